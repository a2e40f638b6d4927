// Joins the controls to what they do, and starts the page.

import { listenForFiles } from "./attachments.js";
import { clearBanners, showError } from "./banners.js";
import { clearConversation, restoreConversation, send, showButtons, stop } from "./conversation.js";
import { $ } from "./dom.js";
import { choosePackage, chosen, packageEvents, refreshPackage } from "./packages.js";
import { keepValueOf, remember } from "./tab_storage.js";
import { TASKS, offerTasks, showTask } from "./tasks.js";

for (const [id, action] of Object.entries({ send, stop, clear: clearConversation })) {
  $(id).onclick = ({ detail }) => {
    $("message").focus();
    if (detail < 2) action(); // a double click acts once
  };
}
for (const id of ["message", "query"]) {
  $(id).onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || !chosen) return;
    const isNewLine = id === "message" && !TASKS[$("task").value].generates;
    if (isNewLine && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    send();
  };
}
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  clearBanners();
  refreshPackage().then(() => $("message").focus(), showError);
};
$("model").onchange = () => {
  clearBanners();
  choosePackage($("model").value);
};
$("task").onchange = () => {
  remember(`task of ${chosen.name}`, $("task").value);
  showTask();
};
packageEvents.addEventListener("change", () => {
  offerTasks(chosen);
  showButtons();
});
// A user who comes back from the terminal may have restarted the server. Send reports a failure.
addEventListener("focus", () => chosen && $("unlock").hidden && refreshPackage().catch(() => {}));

// A narrow screen has room for one section at a time.
const narrow = matchMedia("(max-width: 48rem)");
narrow.onchange = () => {
  for (const section of document.querySelectorAll("aside details")) {
    section.name = narrow.matches ? "sections" : "";
    section.open = !narrow.matches;
  }
};
narrow.onchange();

for (const id of ["message", "query", "temperature", "max-tokens"]) keepValueOf($(id));
await restoreConversation();
listenForFiles();
refreshPackage().catch(showError);
