// Back may fetch the page again, so its reference is kept with this entry of the tab's history. See forms.py.
const fields = document.querySelectorAll("[name=reference]");
const reference = history.state?.reference ?? fields[0].value;
for (const field of fields) field.value = reference;
history.replaceState({ reference }, "", document.body.dataset.url + location.hash);

// The second click of a double click can land on the next page, where the browser would complain of an empty form.
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("button")) event.preventDefault();
});

// Keeps the lists current without a reload, and leaves the forms alone.
async function refresh() {
  const reply = await fetch("?live", { signal: AbortSignal.timeout(5000) });
  if (!reply.ok) throw new Error(reply.statusText);
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  for (const old of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(old.id);
    if (!old.isEqualNode(fresh)) old.replaceWith(fresh);
  }
}

async function poll() {
  if (!document.hidden) {
    document.getElementById("offline").hidden = await refresh().then(() => true, () => false);
  }
  setTimeout(poll, 1000);
}

setTimeout(poll, 300);
