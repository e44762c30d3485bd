"""RabbitMQ as a broker in front of the store. pika is imported only once a broker is used."""
