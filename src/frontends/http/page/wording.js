// Figures as people read them.

export const number = (value, decimals = 0) =>
  value.toLocaleString("en", { maximumFractionDigits: decimals });

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export const rate = (value) => number(value, value < 100 ? 1 : 0);

export function bytes(value) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  let unit = 0;
  for (; value >= 1000 && unit < units.length - 1; unit++) value /= 1024;
  return `${number(value, value < 100 ? 1 : 0)} ${units[unit]}`;
}

export function span(seconds) {
  if (seconds >= 2 * 86400) return count(Math.floor(seconds / 86400), "day");
  if (seconds >= 2 * 3600) return `${Math.floor(seconds / 3600)} h`;
  return seconds >= 60 ? `${Math.floor(seconds / 60)} min` : `${Math.floor(seconds)} s`;
}

export const delay = (seconds) => (seconds < 1 ? `${number(seconds * 1000)} ms` : `${number(seconds, 1)} s`);

/** Both times are the daemon's. */
export function ago(time, now) {
  const seconds = (Date.parse(now) - Date.parse(time)) / 1000;
  return seconds < 60 ? "just now" : `${span(seconds)} ago`;
}

/** A name such as `cuda:0` or `cpu.threads` keeps its case. */
export const capital = (text) => text.replace(/^[a-z](?=[a-z]*( |$))/, (letter) => letter.toUpperCase());

export const unbroken = (text) => text.replaceAll(" ", "\u00a0");
