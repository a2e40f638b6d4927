// What the page can ask of a package, and how the message box looks for each.

import { $ } from "./dom.js";
import { takesPictures } from "./pictures.js";
import { recall } from "./tab_storage.js";

export const TASKS = {
  chat: {
    generates: true,
    action: "Send",
    placeholder: "Message",
    hint: "Send a message to try this package.",
  },
  complete: {
    generates: true,
    action: "Continue",
    placeholder: "Text to continue",
    hint: "This model has no chat template. Begin a text, and it goes on from there.",
  },
  embed: {
    action: "Embed",
    placeholder: "Texts, one on each line",
    hint: "Embed a few texts, to see how close each is to the first.",
  },
  score: {
    action: "Rank",
    placeholder: "Documents, one on each line",
    hint: "Give a query and a few documents, to see them ranked.",
  },
  classify: {
    action: "Classify",
    placeholder: "Texts, one on each line",
    hint: "Give a few texts, to see their classes.",
  },
};

// In the order of TASKS, so that a reranker begins with ranking.
export function tasksOf(facts) {
  if (facts.tasks.includes("generate")) return [facts.can_chat ? "chat" : "complete"];
  return Object.keys(TASKS).filter((task) => facts.tasks.includes(task));
}

export function offerTasks(facts) {
  const tasks = tasksOf(facts);
  $("task").replaceChildren(...tasks.map((task) => new Option(TASKS[task].action, task)));
  const earlier = recall(`task of ${facts.name}`);
  if (tasks.includes(earlier)) $("task").value = earlier;
  $("task").hidden = tasks.length === 1;
  $("attach").hidden = !takesPictures(facts);
  showTask();
}

export function showTask() {
  const { generates, action, placeholder, hint } = TASKS[$("task").value];
  $("send").textContent = action;
  $("message").placeholder = $("message").ariaLabel = placeholder;
  $("turns").dataset.hint = hint;
  $("query").hidden = $("task").value !== "score";
  $("settings").hidden = !generates;
  $("clear").textContent = generates ? "New chat" : "Clear";
}
