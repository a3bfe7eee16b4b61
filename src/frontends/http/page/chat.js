// The conversation, over the same route as Ollama's clients use.

import { Refusal, call, lines } from "./daemon.js";
import { byId, fill, make, withAttributes } from "./dom.js";
import { count, delay, rate } from "./wording.js";

const CUT_OFF = "The connection to Pilotlight was lost before the answer was complete. Send the message again.";
const TOO_LONG = ["context_length_exceeded", "too_large"];
const [log, box, models] = ["log", "message", "model"].map(byId);

/** Each is a question and its answer. */
let turns = [];
/** Stops the answer that is under way, if one is. */
let running = null;
/** The reader has not scrolled away from the end of the conversation. */
let isAtEnd = true;

export async function listModels() {
  try {
    const listed = (await (await call("api/tags")).json()).models;
    const chosen = models.value;
    const option = (value, label) => withAttributes(make("option", label), { value });
    const options = listed.map(({ name }) => option(name, name.replace(/:latest$/, "")));
    fill(models, options.length ? options : option("", "No model yet: run pilotlight pull"));
    if (listed.some(({ name }) => name === chosen)) models.value = chosen;
  } catch (error) {
    // A daemon that is away is reported by the feed, and its return calls this again.
    if (error instanceof Refusal) fill(models, withAttributes(make("option", error.message), { value: "" }));
  }
}

function keepToEnd() {
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

class Answer {
  unshown = null;
  text = document.createTextNode("");
  thinking = document.createTextNode("");
  fold = make("details", make("summary", "Thinking"), withAttributes(make("p", this.thinking), { dir: "auto" }));
  element = make("article.answer", this.fold, withAttributes(make("p.text", this.text), { dir: "auto" }));

  constructor() {
    this.fold.hidden = true;
    // A screen reader waits for the whole answer, and does not spell it out token by token.
    withAttributes(this.element, { "aria-label": "Answer", "aria-busy": true });
  }

  /** Tokens may come faster than a long answer can be laid out, so they are shown once a frame. */
  add({ content = "", thinking = "" }) {
    if (!this.unshown) requestAnimationFrame(() => this.show());
    this.unshown ??= { content: "", thinking: "" };
    this.unshown.content += content;
    this.unshown.thinking += thinking;
  }

  show() {
    if (!this.unshown) return;
    this.text.appendData(this.unshown.content);
    this.thinking.appendData(this.unshown.thinking);
    this.unshown = null;
    this.fold.hidden = !this.thinking.length;
    keepToEnd();
  }

  end(...remarks) {
    this.show();
    this.element.append(...remarks);
    keepToEnd();
    this.element.setAttribute("aria-busy", false);
  }
}

function remarksOn(done) {
  const figures = [
    done.eval_count > 1 && `${rate((done.eval_count / done.eval_duration) * 1e9)} tokens/s`,
    count(done.eval_count, "token"),
    `first after ${delay(done.prompt_eval_duration / 1e9)}`,
    done.devices.length && `on ${done.devices.join(" + ")}`,
  ];
  const troubles = [done.recoveries && `survived ${count(done.recoveries, "fault")}`, done.degraded && "degraded"];
  const spans = (name, texts) => texts.filter(Boolean).map((text) => make(name, text));
  return [make("p.figures", spans("span", figures), spans("span.trouble", troubles)), ...(done.notes ?? []).map(note)];
}

/** Its first sentence says what happened. The rest is folded away. */
function note(text) {
  const [, what, why] = text.match(/^(.+?\.) (.+)$/s) ?? [];
  return why ? make("details.note", make("summary", what), make("p", why)) : make("p.note", text);
}

/** Gives the last line of the answer. */
async function stream(messages, answer, signal) {
  const body = { messages, model: models.value || undefined, think: byId("think").checked };
  for await (const line of lines(await call("api/chat", { body, signal }))) {
    if (line.error) throw new Refusal(line.error, { code: line.code });
    answer.add(line.message);
    if (line.done) return line;
  }
  throw new Refusal(CUT_OFF);
}

/** Gives the remarks on the answer. The oldest turns go, half at a time, until the context has room. */
async function streamWithinContext(conversation, question, answer, signal) {
  for (let dropped = 0; ; dropped += Math.ceil((conversation.length - dropped) / 2)) {
    try {
      const done = await stream([...conversation.slice(dropped).flat(), question], answer, signal);
      conversation.splice(0, dropped);
      const loss = `The model no longer sees the oldest ${count(dropped, "turn")}, for which its context has no room.`;
      return [...remarksOn(done), ...(dropped ? [note(loss)] : [])];
    } catch (error) {
      if (!TOO_LONG.includes(error.code) || dropped === conversation.length) throw error;
    }
  }
}

async function send(content) {
  const [conversation, question, answer] = [turns, { role: "user", content }, new Answer()];
  log.append(withAttributes(make("article.question", content), { "aria-label": "You", dir: "auto" }), answer.element);
  isAtEnd = true;
  keepToEnd();
  setRunning(new AbortController());
  const { signal } = running;
  try {
    answer.end(...(await streamWithinContext(conversation, question, answer, signal)));
  } catch (error) {
    if (!signal.aborted) {
      const why = error instanceof Refusal ? error.message : CUT_OFF;
      answer.end(withAttributes(make("p.error", why), { role: "alert" }));
      // The turn is no part of the conversation, so it is offered again.
      if (!box.value) write(content);
      if (error.status === 401) document.dispatchEvent(new Event("keyrefused"));
      return;
    }
    answer.end(make("p.figures", make("span", "Stopped")));
    // An empty answer would teach the model to give more of them.
    if (!answer.text.length) return;
  } finally {
    setRunning(null);
  }
  conversation.push([question, { role: "assistant", content: answer.text.data }]);
}

function setRunning(controller) {
  running = controller;
  if ([byId("send"), byId("stop")].includes(document.activeElement)) box.focus();
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

function write(text) {
  box.value = text;
  fitBox();
}

function fitBox() {
  box.style.height = "auto";
  if (box.value) box.style.height = `${box.scrollHeight}px`;
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = box.value.trim();
  if (!content || running) return;
  write("");
  send(content);
});
log.addEventListener("scroll", () => {
  isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 48;
});
new ResizeObserver(keepToEnd).observe(log);
box.addEventListener("input", fitBox);
box.addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && !event.shiftKey) {
    event.preventDefault();
    byId("composer").requestSubmit();
  }
});
byId("stop").addEventListener("click", () => running?.abort());
byId("new").addEventListener("click", () => {
  running?.abort();
  turns = [];
  log.replaceChildren();
  box.focus();
});
// A model may have been pulled since the page was opened.
models.addEventListener("focus", listModels);
