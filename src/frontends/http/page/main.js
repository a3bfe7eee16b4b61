// Follows the daemon for as long as the page is in view, and says what state it is in.

import { listModels } from "./chat.js";
import { Refusal, call, hasKey, lines, setKey } from "./daemon.js";
import { byId, fill, make } from "./dom.js";
import { showLayers } from "./layers.js";
import { showMachine } from "./machine.js";
import { number, span } from "./wording.js";

const RETRY_MS = 2000;
const RESUME_MS = 250;
/** The daemon writes a line about every 5 s, or 10 s if its engine is silent. */
const SILENCE_MS = 20000;
const HEADLINES = {
  ok: "All is well",
  degraded: "Degraded",
  away: "Not answering",
  locked: "Locked",
};
const UNREACHABLE = "Pilotlight cannot be reached. It may be restarting, or the network may be down.";

let stopFollowing = () => {};

function showState(state, reasons = [], notes = []) {
  document.body.dataset.state = state;
  document.title = state === "ok" ? "Pilotlight" : `${HEADLINES[state]} · Pilotlight`;
  byId("unlock").hidden = state !== "locked";
  fill(byId("state"), HEADLINES[state]);
  fill(byId("reasons"), reasons.map((it) => make("li.reason", it)), notes.map((it) => make("li", it)));
}

function showAway(why) {
  showState("away", [`${why} This page keeps trying, and shows what it last heard.`]);
}

function show({ status, speeds, time }) {
  showState(status.state, status.reasons, status.notes);
  const facts = {
    Running: number(status.running),
    Queued: number(status.queued),
    Up: span(status.uptime),
    Version: status.version,
  };
  fill(byId("facts"), Object.entries(facts).map(([name, it]) => make("div", make("dt", name), make("dd", it))));
  showLayers(status);
  showMachine(status, speeds, time);
}

function askForKey(wasWrong) {
  setKey(null);
  showState("locked");
  fill(byId("key-error"), wasWrong && "That key is wrong. Use the one that http.api_key or its file holds.");
  byId("key").focus();
}

async function follow() {
  stopFollowing();
  // A browser has only six connections to a server, which tabs in the background would use up.
  if (document.hidden) return;
  const connection = new AbortController();
  let timer;
  let isWanted = true;
  stopFollowing = () => {
    isWanted = false;
    clearTimeout(timer);
    connection.abort();
  };
  const after = (time, action) => {
    clearTimeout(timer);
    timer = setTimeout(action, time);
  };

  let failure;
  let hasHeard = false;
  try {
    after(SILENCE_MS, () => connection.abort());
    const response = await call("page/live", { signal: connection.signal });
    listModels();
    for await (const line of lines(response)) {
      after(SILENCE_MS, () => connection.abort());
      hasHeard = true;
      if (line.error) showAway(line.error);
      else show(line);
    }
  } catch (error) {
    failure = error;
  }
  if (!isWanted) return;
  stopFollowing();
  // The daemon ends the feed at each reload, which is no outage.
  if (hasHeard && !failure) return after(RESUME_MS, follow);
  if (failure?.status === 401) return askForKey(hasKey());
  showAway(failure instanceof Refusal ? failure.message : UNREACHABLE);
  after(RETRY_MS, follow);
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  // No key has other characters, and a header could not carry them.
  if (!/^[ -~]+$/.test(key)) return askForKey(true);
  setKey(key, byId("remember").checked);
  follow();
});

const views = document.querySelectorAll("nav button");
for (const button of views) {
  button.addEventListener("click", () => {
    document.body.dataset.view = button.value;
    for (const view of views) view.setAttribute("aria-pressed", view === button);
  });
}

document.addEventListener("visibilitychange", follow);
document.addEventListener("keyrefused", follow);
follow();
