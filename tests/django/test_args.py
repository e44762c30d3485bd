"""Django's own objects as args."""


def test_rows_are_refused_with_the_advice_to_pass_keys(site):
    site.script("""
        import pytest
        from django.utils.functional import SimpleLazyObject
        from pseudocron import InvalidInput, task
        from shop.models import Order

        @task
        def ship(order: Order = None, id: int = 0): ...

        for name in "order", "id":
            for row in Order(pk=1), SimpleLazyObject(lambda: Order(pk=1)):
                with pytest.raises(InvalidInput, match="Pass its primary key"):
                    ship.enqueue(**{name: row})
        with pytest.raises(InvalidInput, match="Pass a list of its primary keys"):
            ship.enqueue(Order.objects.all())
    """)
