// The two lines above the message box.

import { $ } from "./dom.js";

export function showError(error) {
  addLine($("error"), error.message);
}

export function showNotice(text) {
  addLine($("notice"), text);
}

export function clearBanners() {
  $("error").textContent = $("notice").textContent = "";
}

function addLine(banner, line) {
  if (!banner.textContent.includes(line)) banner.append(banner.textContent ? `\n${line}` : line);
}
