// Talking to the server. The key lives in this origin's storage, which no other site or port can read.

import { setClock } from "./format.js";

const PATIENCE = 20_000;

export class Failure extends Error {
  /** `status` is HTTP's, or 0 if no answer came. */
  constructor(status, text) {
    super(text);
    this.status = status;
  }
}

export function query(params) {
  const text = new URLSearchParams(Object.entries(params).filter(([, value]) => value != null && value !== "")).toString();
  return text && `?${text}`;
}

async function send(method, path, key = localStorage.getItem("key") ?? "") {
  let response, body;
  try {
    const headers = { Authorization: `Bearer ${key}` };
    response = await fetch(`api/${path}`, { method, headers, signal: AbortSignal.timeout(PATIENCE) });
    setClock(response.headers.get("date"));
    body = await response.text();
  } catch (error) {
    const slow = error.name === "TimeoutError";
    throw new Failure(0, slow ? "The cluster is slow to answer." : "The dashboard's server has stopped.");
  }
  if (response.ok) return JSON.parse(body);
  const explained = response.headers.get("content-type") === "application/json";
  throw new Failure(response.status, explained ? JSON.parse(body).error : `The server said: ${response.statusText}.`);
}

export const get = (path, params = {}) => send("GET", path + query(params));
export const post = (path) => send("POST", path);

/** A browser that is logged in already leaves the code unspent. */
export async function logIn(code) {
  const known = localStorage.getItem("key") && (await get("session").then(() => true, () => false));
  if (!known) localStorage.setItem("key", (await send("POST", "login", code)).key);
}
