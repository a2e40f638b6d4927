// Which package is chosen, and which one gave an answer. A restart or a reload may put another
// package under the same name, so only the SHA-256 tells them apart.

import { showError, showNotice } from "./banners.js";
import { $ } from "./dom.js";
import { showPackage, titleOf } from "./facts.js";
import { jsonOf, request } from "./server.js";
import { recall, remember } from "./tab_storage.js";

const ATTEMPTS = 3;

export const packageEvents = new EventTarget(); // "change", once `chosen` is another
export let chosen = null; // what GET /package says of it

let wantedName = recall("model");
let refreshes = 0;

export async function refreshPackage(signal) {
  const serial = ++refreshes;
  const { data } = await jsonOf(await request("v1/models", { signal }));
  const names = data.map(({ id }) => id);
  const name = names.includes(wantedName) ? wantedName : names[0];
  const facts = await describe(name, signal);
  if (serial === refreshes || !chosen) show(names, name, facts);
  return facts;
}

// Gives the response to `ask(facts)`, and the facts of the package that it is from. That is known
// when the same package had the name both before the request and once it was taken up.
export async function askPackage(ask, signal) {
  for (let attempt = 0; attempt < ATTEMPTS; attempt++) {
    const facts = await refreshPackage(signal);
    const response = await ask(facts);
    const since = await describe(facts.name, signal).catch((error) => {
      if (error.name === "AbortError") throw error;
      // A server that is shutting down finishes its answers, and takes no more requests.
      return error.status === 404 ? null : facts;
    });
    if (since?.sha256 === facts.sha256) return { facts, response };
    response.body.cancel();
  }
  throw new Error("The server's package keeps changing, so no answer can be put under its name.");
}

async function describe(name, signal) {
  return jsonOf(await request(`package?${new URLSearchParams({ model: name })}`, { signal }));
}

function show(names, name, facts) {
  const select = $("model");
  if (String([...select.options].map(({ value }) => value)) !== String(names)) {
    select.replaceChildren(...names.map((each) => new Option(each, each)));
  }
  select.value = name;
  select.hidden = names.length === 1;
  $("name").hidden = !select.hidden;
  $("unlock").hidden = true;
  if (JSON.stringify(facts) === JSON.stringify(chosen)) return;
  const wasReplaced = chosen && (name !== wantedName || chosen.name === facts.name);
  if (wasReplaced && titleOf(facts) !== titleOf(chosen)) {
    showNotice(`The server now has ${titleOf(facts)} in place of ${titleOf(chosen)}.`);
  }
  [chosen, wantedName] = [facts, name];
  showPackage(facts);
  packageEvents.dispatchEvent(new Event("change"));
}

export function choosePackage(name) {
  const earlier = wantedName;
  remember("model", (wantedName = name));
  refreshPackage().catch((error) => {
    // The menu must not name one package above the facts of another.
    remember("model", ($("model").value = wantedName = earlier));
    showError(error);
  });
}
