// Talking to the daemon. Paths are relative, so that the page works under a proxy's sub-path.

const KEY_ITEM = `pilotlight-key:${location.pathname}`;

/** An error that the daemon, or a proxy before it, put into words. */
export class Refusal extends Error {
  constructor(message, { status, code } = {}) {
    super(message);
    Object.assign(this, { status, code });
  }
}

/** A browser may forbid storage. The key then lasts until the page is left. */
function stored(use) {
  try {
    return use();
  } catch {
    return null;
  }
}

let key = stored(() => sessionStorage.getItem(KEY_ITEM) ?? localStorage.getItem(KEY_ITEM));

export const hasKey = () => Boolean(key);

export function setKey(text, remember) {
  key = text;
  stored(() => {
    for (const storage of [sessionStorage, localStorage]) storage.removeItem(KEY_ITEM);
    if (text) (remember ? localStorage : sessionStorage).setItem(KEY_ITEM, text);
  });
}

export async function call(path, { body, signal } = {}) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  if (body) headers["Content-Type"] = "application/json";
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, headers, signal, cache: "no-store", body: JSON.stringify(body) });
  if (response.ok) return response;
  const told = await response.json().catch(() => null);
  const otherwise = `The server answered with status ${response.status}. Check that Pilotlight is running.`;
  const message = typeof told?.error === "string" ? told.error : otherwise;
  throw new Refusal(message, { status: response.status, code: told?.code });
}

/** The objects of a response that has one on each line. */
export async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { done, value } = await reader.read();
    if (done) return;
    const whole = (rest + value).split("\n");
    rest = whole.pop();
    for (const line of whole) yield JSON.parse(line);
  }
}
