// Every page works without this. It saves clicks, follows an unfinished job, and shows times in the local zone.
"use strict";

const find = (selector) => document.querySelector(selector);
const findAll = (selector) => [...document.querySelectorAll(selector)];
const sleep = (milliseconds) => new Promise((done) => setTimeout(done, milliseconds));

function showLocalTimes(root = document) {
  const day = { year: "numeric", month: "short", day: "numeric" };
  const clock = { hour: "2-digit", minute: "2-digit", timeZoneName: "short" };
  const exact = new Intl.DateTimeFormat(undefined, { ...day, ...clock, second: "2-digit" });
  const brief = new Intl.DateTimeFormat(undefined, { weekday: "short", ...clock });
  const fine = new Intl.DateTimeFormat(undefined, {
    hour: "2-digit", minute: "2-digit", second: "2-digit", fractionalSecondDigits: 3,
  });
  for (const time of root.querySelectorAll("time")) {
    const moment = new Date(time.dateTime);
    if (isNaN(moment)) continue;
    if (time.title) time.title = exact.format(moment);
    if ("exact" in time.dataset) time.textContent = exact.format(moment);
    if ("clock" in time.dataset) time.textContent = fine.format(moment);
  }
  for (const title of findAll("title[data-at]")) {
    title.textContent = `${brief.format(new Date(title.dataset.at))}: ${title.dataset.words}`;
  }
}

// A second click, while the first is on its way, would hide the first one's answer.
function submitOnce() {
  let sentAt = -Infinity;
  addEventListener("submit", (event) => {
    if (event.target.method !== "post" || event.submitter?.formMethod === "dialog") return;
    if (event.timeStamp - sentAt < 5000) event.preventDefault();
    else sentAt = event.timeStamp;
  });
  addEventListener("pageshow", (event) => {
    if (event.persisted) sentAt = -Infinity;
  });
}

const rowBoxes = () => findAll("input[type=checkbox][name=id]");
const selectedIds = () => rowBoxes().filter((box) => box.checked).map((box) => box.value);

function showSelection() {
  const all = find("[data-select-all]");
  if (!all) return;
  const count = selectedIds().length;
  all.parentElement.hidden = false;
  all.checked = count === rowBoxes().length;
  all.indeterminate = count > 0 && !all.checked;
  find("[data-selected]").textContent = count ? `${count} selected` : "Select all";
  for (const button of findAll("[data-needs-selection]")) button.disabled = !count;
}

// The address holds the selection by id, so Back restores it even if the rows have moved.
function keepSelection() {
  addEventListener("change", ({ target }) => {
    if (target.type !== "checkbox") return;
    if (target.matches("[data-select-all]")) rowBoxes().forEach((box) => (box.checked = target.checked));
    const address = new URL(location);
    address.searchParams.set("selected", selectedIds().join(" "));
    history.replaceState(null, "", address);
    showSelection();
  });
}

// A note is kept for the question or the wait that it was typed for, until the tab is closed.
const noteKey = (note) => `pseudocron-note-${note.dataset.note}`;

function restoreNotes() {
  for (const note of findAll("[data-note]")) note.value ||= sessionStorage.getItem(noteKey(note)) ?? "";
}

function keepNotes() {
  restoreNotes();
  addEventListener("input", ({ target }) => {
    if (target.dataset.note) sessionStorage.setItem(noteKey(target), target.value);
  });
}

const parse = (text) => new DOMParser().parseFromString(text, "text/html");

// Returns the reply, or else a reason in words and whether to try again.
async function ask(address) {
  const options = { redirect: "manual", signal: AbortSignal.timeout(10_000) };
  try {
    const reply = await fetch(address, options);
    if (reply.ok) return { text: await reply.text() };
    if (reply.status >= 500) return { problem: "the server or its store is not answering", again: true };
    return { problem: reply.status === 404 ? "the job is gone" : "you are no longer signed in" };
  } catch {
    return { problem: "the server cannot be reached", again: true };
  }
}

async function goOnSearching() {
  for (let link; (link = find("[data-go-on]")); ) {
    const { text, problem } = await ask(link.href);
    const results = text && parse(text).querySelector("#results");
    if (!results) {
      find("[data-searched]").textContent = `The search has stopped: ${problem ?? "the reply was not a list"}.`;
      return;
    }
    const next = results.querySelector("[data-go-on]");
    if (next && results.dataset.found === find("#results").dataset.found) {
      // Only the count changes, so that the rows stay still under the pointer.
      link.setAttribute("href", next.getAttribute("href"));
      find("[data-searched]").textContent = results.querySelector("[data-searched]").textContent;
      continue;
    }
    const selected = selectedIds();
    find("#results").replaceWith(results);
    rowBoxes().forEach((box) => (box.checked = selected.includes(box.value)));
    showSelection();
    showLocalTimes();
  }
}

// A button goes by its action, so that one that has the focus never turns into another.
const identity = (node) => `${node.nodeName} ${node.id || (node.nodeName === "BUTTON" && node.value)}`;

// Make a node like a fresh one. What stays is not replaced, so it keeps its focus, text and scroll position.
function update(node, fresh) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== fresh.nodeValue) node.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || name === "checked" || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  if (node.nodeName === "TEXTAREA") return;
  const unused = {};
  for (const child of node.childNodes) (unused[identity(child)] ??= []).push(child);
  let next = node.firstChild;
  const dropUpTo = (end) => {
    while (next !== end) {
      const dropped = next;
      next = next.nextSibling;
      dropped.remove();
    }
  };
  for (const wanted of [...fresh.childNodes]) {
    const kept = unused[identity(wanted)]?.shift();
    if (kept) update(kept, wanted);
    // Moving an element would take its focus, so what lies before it goes instead.
    if (kept?.nodeType === Node.ELEMENT_NODE && kept.parentNode) dropUpTo(kept);
    if (kept && kept === next) next = next.nextSibling;
    else node.insertBefore(kept ?? wanted, next);
  }
  dropUpTo(null);
}

// Returns what `ask` does.
async function refreshJob(job) {
  const reply = await ask(job.dataset.live);
  if (reply.problem || (reply.text.startsWith("{") && JSON.parse(reply.text).stage === job.dataset.stage)) return reply;
  const inUse = findAll("[data-attempt]:has(details[open])").map((one) => `&attempt=${one.dataset.attempt}`);
  const page = await ask(job.dataset.page + inUse.reverse().join(""));
  if (page.problem) return page;
  const fresh = parse(page.text).querySelector("#job");
  if (!fresh) return { problem: "you are no longer signed in" }; // the app's own login page has answered
  // A click that was meant for the old state must not land on a button of the new one.
  if (fresh.dataset.version !== job.dataset.version) job.animate({ pointerEvents: ["none", "none"] }, 700);
  showLocalTimes(fresh);
  update(job, fresh);
  restoreNotes();
  return page;
}

async function followJob(job) {
  const warning = find("[data-not-live]");
  for (await sleep(500); job.dataset.live; await sleep(1000)) {
    if (document.hidden) continue;
    const { problem, again } = await refreshJob(job);
    warning.hidden = !problem;
    if (problem) warning.textContent = `This page is not being updated: ${problem}.${again ? " Trying again." : ""}`;
    if (problem && !again) return;
  }
}

showLocalTimes();
submitOnce();
showSelection();
keepSelection();
goOnSearching();
if (find("#job")) followJob(find("#job"));
// Not after Back or Forward, which must not restart an action that the operator has stopped.
if (performance.getEntriesByType("navigation")[0]?.type !== "back_forward") find("[data-continues]")?.submit();
keepNotes();
