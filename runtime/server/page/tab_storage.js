// What outlives a reload, and goes when the tab is closed.

import { showNotice } from "./banners.js";

export function recall(key) {
  try {
    return JSON.parse(sessionStorage.getItem(`aotpack.${key}`));
  } catch {
    return null; // the browser may be set to store nothing
  }
}

export function remember(key, value) {
  try {
    sessionStorage.setItem(`aotpack.${key}`, JSON.stringify(value));
  } catch {
    showNotice("The browser's storage is full or turned off, so a reload will lose what is new.");
  }
}

export function keepValueOf(field) {
  field.value = recall(field.id) ?? field.value;
  field.addEventListener("input", () => remember(field.id, field.value));
}
