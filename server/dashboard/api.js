// Asks the server, with the token that this tab was given.

const PATIENCE_MILLISECONDS = 20000;
const TOKEN_KEY = "zyxc-token";

export const token = {
  get: () => sessionStorage.getItem(TOKEN_KEY),
  set: (text) => sessionStorage.setItem(TOKEN_KEY, text),
  forget: () => sessionStorage.removeItem(TOKEN_KEY),
};

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export async function ask(route, query = {}) {
  const secret = token.get();
  const headers = secret ? { Authorization: `Bearer ${secret}` } : {};
  const signal = AbortSignal.timeout(PATIENCE_MILLISECONDS);
  const url = [route, new URLSearchParams(query).toString()].filter(Boolean).join("?");
  const response = await fetch(url, { headers, signal, cache: "no-store" }).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (response.ok) return response;
  if (response.status === 401) throw new Refusal(401, secret ? "The server does not accept that token." : "");
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, `The server answered ${response.status}: ${body?.detail ?? response.statusText}`);
}

export const askJson = async (route, query) => (await ask(route, query)).json();
