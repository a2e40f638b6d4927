// Has the server try a picture, since only it knows what it can read and what will fit.

import { imagePart, takesPictures } from "./pictures.js";
import { request } from "./server.js";

export async function checkPicture(facts, url, signal) {
  if (!takesPictures(facts)) throw new Error(`${facts.name} takes no images.`);
  const [path, fields] = trial(facts.tasks, [imagePart(url)]);
  await request(path, { body: { model: facts.name, ...fields }, signal });
}

function trial(tasks, content) {
  if (tasks.includes("generate")) return ["tokenize", { messages: [{ role: "user", content }] }];
  // /tokenize knows nothing of a pooling model's own template, so here the model runs.
  if (tasks.includes("score")) return ["score", { queries: "?", documents: { content } }];
  return ["classify", { input: { content } }];
}
