// The Copy buttons. Their label is in the style sheet, so that no selection holds it.

export async function copyWith(button, text) {
  const isCopied = await navigator.clipboard?.writeText(text).then(
    () => true,
    () => false,
  );
  button.dataset.result = isCopied || copyByCommand(text) ? "Copied" : "Not copied";
  setTimeout(() => delete button.dataset.result, 1500);
}

// A page from another machine, over plain HTTP, has no navigator.clipboard.
function copyByCommand(text) {
  const fill = (event) => {
    event.preventDefault();
    event.clipboardData.setData("text/plain", text);
  };
  document.addEventListener("copy", fill);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return isCopied;
}
