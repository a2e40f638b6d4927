// Holds the data: URL of each attachment. One photo can fill a tab's storage, so they are kept in
// IndexedDB, and the rest of the page refers to a picture as { id, name }.

import { showNotice } from "./banners.js";

const STORE = "pictures";
const KEPT_MS = 7 * 24 * 3600 * 1000; // a tab that is closed cannot delete its own

const urls = new Map();
let database;

export function urlOf({ id }) {
  return urls.get(id);
}

export function newPicture(name) {
  return { id: `${Date.now()}-${Math.random()}`, name };
}

export async function keepPicture({ id }, url) {
  urls.set(id, url);
  await inStore((store) => store.put(url, id)).catch(() =>
    showNotice("The browser's storage is full or turned off, so a reload will lose the pictures."),
  );
}

export function dropPicture({ id }) {
  urls.delete(id);
  inStore((store) => store.delete(id)).catch(() => {});
}

// Loads this tab's pictures, and deletes the old ones of other tabs. One that fails has no URL.
export async function loadPictures(pictures) {
  const own = new Set(pictures.map(({ id }) => id));
  for (const id of await inStore((store) => store.getAllKeys()).catch(() => [])) {
    if (own.has(id)) urls.set(id, await inStore((store) => store.get(id)).catch(() => undefined));
    else if (parseInt(id) < Date.now() - KEPT_MS) dropPicture({ id });
  }
}

async function inStore(work) {
  database ??= new Promise((resolve, reject) => {
    const opening = indexedDB.open("aotpack");
    opening.onupgradeneeded = () => opening.result.createObjectStore(STORE);
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = () => reject(opening.error);
  });
  const transaction = (await database).transaction(STORE, "readwrite");
  const request = work(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}
