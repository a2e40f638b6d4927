// A picture as a part of a request, and as a preview.

import { add } from "./dom.js";
import { urlOf } from "./picture_store.js";

export function takesPictures(facts) {
  return facts.takes_images && (facts.can_chat || !facts.tasks.includes("generate"));
}

export function imagePart(url) {
  return { type: "image_url", image_url: { url } };
}

export function partOf(picture) {
  if (urlOf(picture)) return imagePart(urlOf(picture));
  throw new Error(`The browser has lost ${picture.name}. Attach it again, in a new chat.`);
}

// The server names a picture by its place in the request, which means nothing to a user.
export function namingPicture(error, name) {
  const reason = error.message
    .replace(/^.*?content\[\d+\][\w.]*:? ?/, "")
    .replace(/^(input|document) \d+( with its query)?(: )?/, "")
    .replace(/^(the prompt)? is too long/, "it is too large");
  return new Error(`${name}: ${reason}`);
}

export function addPreview(parent, picture) {
  const preview = add(parent, "span", "picture");
  if (urlOf(picture)) {
    const image = Object.assign(add(preview, "img"), { alt: "", src: urlOf(picture) });
    image.onerror = () => image.remove(); // few browsers show a PDF, TIFF or HEIC
  }
  add(preview, "span", "name", picture.name);
  return preview;
}
