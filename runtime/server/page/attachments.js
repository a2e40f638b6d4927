// The pictures for the next message. The server checks each as soon as it is attached.

import { clearBanners, showError } from "./banners.js";
import { $, add } from "./dom.js";
import { chosen, refreshPackage } from "./packages.js";
import { checkPicture } from "./picture_check.js";
import { dropPicture, keepPicture, newPicture, urlOf } from "./picture_store.js";
import { addPreview, namingPicture, takesPictures } from "./pictures.js";
import { recall, remember } from "./tab_storage.js";

const MAX_FILE_MIB = 64; // the server's limit. Reading a far larger file would hang the tab.

export let attached = recall("attached") ?? [];
const checks = new Map(); // for each picture that is being checked: { passed, controller }

export function setAttached(pictures) {
  attached = pictures;
  remember("attached", attached);
  $("attachments").replaceChildren();
  for (const picture of attached) {
    const preview = addPreview($("attachments"), picture);
    if (checks.has(picture)) add(preview, "span", "working", "Checking…");
    const button = Object.assign(add(preview, "button", "", "×"), { type: "button" });
    button.ariaLabel = button.title = `Remove ${picture.name}`;
    button.onclick = ({ detail }) => {
      // The next picture's button moves under the second half of a double click.
      if (detail < 2) remove(picture);
      $("message").focus();
    };
  }
}

export function restoreAttachments() {
  for (const { name } of attached.filter((picture) => !urlOf(picture))) {
    showError(new Error(`${name} was not kept over the reload. Attach it again.`));
  }
  setAttached(attached.filter(urlOf));
}

function attach(files) {
  clearBanners();
  for (const file of files) {
    const picture = newPicture(file.name);
    const controller = new AbortController();
    const passed = admit(file, picture, controller.signal).then(
      () => true,
      (error) => {
        if (controller.signal.aborted) return true;
        showError(namingPicture(error, file.name));
        remove(picture);
        return false;
      },
    );
    checks.set(picture, { passed, controller });
    passed.then(() => checks.delete(picture) && setAttached(attached));
    setAttached([...attached, picture]);
  }
}

export async function allChecksPass() {
  while (checks.size) {
    const results = await Promise.all([...checks.values()].map(({ passed }) => passed));
    if (results.includes(false)) return false;
  }
  return true;
}

function remove(picture) {
  checks.get(picture)?.controller.abort();
  dropPicture(picture);
  setAttached(attached.filter((other) => other !== picture));
}

async function admit(file, picture, signal) {
  if (!file.size) throw new Error("the file is empty.");
  if (file.size > MAX_FILE_MIB << 20) throw new Error(`the file is over ${MAX_FILE_MIB} MiB.`);
  const url = await dataUrl(file);
  await checkPicture(await refreshPackage(signal), url, signal);
  await keepPicture(picture, url);
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("the file cannot be read."));
    reader.readAsDataURL(file);
  });
}

export function listenForFiles() {
  $("attach").onclick = () => $("files").click();
  $("files").onchange = () => {
    attach([...$("files").files]);
    $("files").value = "";
    $("message").focus();
  };
  document.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // Office programs put a picture of the copied text beside the text.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    attach([...files]);
  });
  // Left alone, the browser would leave this page to show a file that is dropped on it.
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      const isWelcome = type === "dragover" && Boolean(chosen && takesPictures(chosen));
      $("composer").classList.toggle("dropping", isWelcome);
      if (type === "drop") attach([...event.dataTransfer.files]);
    });
  }
}
