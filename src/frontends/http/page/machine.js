// The devices, memory, speed, and what has gone wrong.

import { byId, fill, make, withAttributes, withVariables } from "./dom.js";
import { ago, bytes, capital, count, number, rate, span, unbroken } from "./wording.js";

const HAPPENINGS = {
  failed: "failed",
  recovered: "recovered",
  restarted: "was restarted on request",
  acquitted: "was cleared: the fault was a model's",
};

export function showMachine(status, speeds, now) {
  fill(byId("devices"), status.devices.map((it) => device(it, status.reasons)));
  fill(byId("memory"), memory(status));
  fill(byId("speed"), speeds.length ? speed(speeds, now) : make("p.quiet", "Each answer will leave a bar here."));
  const incidents = status.history.map((it) => incident(it, now)).reverse();
  fill(byId("history"), incidents.length ? incidents : make("li.quiet", "None since the service started."));
}

function device({ id, name, state, reason, kernels, threads, restarts, upload, next_try }, reasons) {
  const isTold = reasons.some((it) => it.includes(reason));
  const facts = [
    kernels,
    threads && count(threads, "thread"),
    restarts && count(restarts, "restart"),
    upload && `loading ${upload.model}: ${number((100 * upload.done) / upload.total)}%`,
    next_try && `next try in ${span(next_try)}`,
  ];
  const element = make(
    `li.${state}`,
    make("code", id),
    make("div", make("strong", name), " ", make("span.quiet", facts.filter(Boolean).map(unbroken).join(" · "))),
    make("span.badge", capital(state)),
    reason && !isTold && make("p.note", capital(reason)),
  );
  return withAttributes(element, { "data-device": id });
}

function memory({ devices, memory, attention_state: attention }) {
  const cards = devices.filter((it) => it.memory);
  return [
    ...cards.map(({ id, memory }) => gauge(id, memory.total - memory.free, memory.total, id)),
    memory && gauge("Host", memory.total - memory.available, memory.total, "cpu"),
    attention && gauge("Attention state", attention.used, attention.cap, "cpu"),
  ];
}

function gauge(name, used, total, device) {
  const bar = withVariables(make("div.gauge"), { share: total ? used / total : 0 });
  const figures = make("span.quiet", `${bytes(used)} of ${bytes(total)}`);
  return make("li", make("span", name), figures, withAttributes(bar, { "data-device": device }));
}

function speed(speeds, now) {
  const rates = speeds.map((it) => it.tokens_per_second);
  const [least, most] = [Math.min(...rates), Math.max(...rates)];
  const bars = speeds.map(({ time, tokens_per_second, devices, degraded }) => {
    const bar = withVariables(make(degraded ? "i.trouble" : "i"), { share: tokens_per_second / most });
    const when = new Date(time).toLocaleString();
    const title = `${rate(tokens_per_second)} tokens/s on ${devices.join(" + ")}${degraded ? ", degraded" : ""}, ${when}`;
    return withAttributes(bar, { title, "data-device": devices[0] });
  });
  const seconds = (Date.parse(now) - Date.parse(speeds[0].time)) / 1000;
  const extent = `${count(speeds.length, "answer")} in ${span(Math.max(seconds, 1))}`;
  const summary = `${count(speeds.length, "answer")}, from ${rate(least)} to ${rate(most)} tokens a second`;
  return [
    make("p.latest", make("strong", rate(rates.at(-1))), make("span.quiet", ` tokens/s, ${ago(speeds.at(-1).time, now)}`)),
    withAttributes(make("div.bars", bars), { role: "img", "aria-label": summary }),
    make("p.axis.quiet", make("span", extent), make("span", `best ${rate(most)}`)),
  ];
}

function incident({ time, device, what, reason, count: times }, now) {
  const when = withAttributes(make("time.quiet", ago(time, now)), { datetime: time, title: new Date(time).toLocaleString() });
  return make(
    `li.${what}`,
    make("div", make("code", device), ` ${HAPPENINGS[what] ?? what}`, times > 1 && ` ${number(times)} times`),
    when,
    reason && make("p.note", capital(reason)),
  );
}
