// Shows a package's build and verification.

import { $, add } from "./dom.js";

export function titleOf({ name, sha256 }) {
  return `${name} (${sha256.slice(0, 8)})`;
}

export function showPackage(facts) {
  document.title = `${facts.name} · aotpack`;
  $("name").textContent = facts.name;
  showVerdict($("verdict"), facts);
  showRows($("build"), buildRows(facts));
  showRows($("verification"), verificationRows(facts.verification));
}

// The line above an answer, which opens to the facts of the package that gave it.
export function showByline(details, facts) {
  const summary = add(details, "summary", "", `${titleOf(facts)} · `);
  showVerdict(add(summary, "span"), facts);
  showRows(add(details, "dl"), [...buildRows(facts), ...verificationRows(facts.verification)]);
}

function showVerdict(element, { verification }) {
  element.textContent = verification.verified ? "verified" : "not verified";
  element.className = verification.verified ? "verified" : "unverified";
}

function showRows(list, rows) {
  list.replaceChildren();
  for (const [name, value] of rows.filter(([, value]) => value != null)) {
    add(list, "dt", "", name);
    add(list, "dd", "", value);
  }
}

function buildRows({ source, ...facts }) {
  return [
    ["Source", source.model],
    ["Revision", source.revision?.slice(0, 12)],
    ["Adapter", source.adapter?.model],
    ["Architecture", source.architecture],
    ["Tasks", facts.tasks.join(", ")],
    ["Weights", facts.weights],
    ["Target", `${facts.target} (${facts.device})`],
    ["Context", `${facts.max_model_len} tokens`],
    ["Built by", facts.producer],
    ["SHA-256", facts.sha256],
  ];
}

function verificationRows({ image, variants, ...record }) {
  const measured = variants.find(({ name }) => name === record.measured_on);
  return [
    ["Reference", record.verified ? record.reference : "none: it was built with --no-verify"],
    ["Tokens", record.tokens],
    ["KL divergence", figure(record.kl_divergence)],
    ["Top-1 agreement", percent(record.top1_agreement)],
    ["Lowest cosine", record.cosine?.toFixed(5)],
    ["After an image", image && imageLoss(image)],
    ["Measured on", measured && ranOn(measured)],
    ...variants.flatMap(variantRows),
  ];
}

function imageLoss({ kl_divergence, top1_agreement, tokens }) {
  const agreement = percent(top1_agreement);
  return `KL divergence ${figure(kl_divergence)}, top-1 ${agreement} over ${tokens} tokens`;
}

function variantRows(variant) {
  const { name, status, tower } = variant;
  if (variant.compilation_error == null) return [[name, status]];
  return [
    [name, `${status} on ${ranOn(variant)}, ${compilationError(variant)}`],
    [`${name}, tower`, tower && `${compilationError(tower)} at ${tower.pixels} pixels`],
  ];
}

function compilationError({ compilation_error, limit }) {
  return `compilation error ${figure(compilation_error)} (limit ${limit})`;
}

// Older records do not say, but their every proxy ran on the host's CPU.
function ranOn({ name, status, ran_on }) {
  return ran_on ?? (status === "by proxy" ? "the host's CPU" : name);
}

function figure(value) {
  return value && Math.abs(value) < 1e-4 ? value.toExponential(1) : value?.toPrecision(2);
}

function percent(share) {
  return share == null ? null : `${(100 * share).toFixed(1)}%`;
}
