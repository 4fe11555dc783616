// Gives each command, which is a <pre>, a Copy button and a place in the tab order.

const CONFIRMATION_MS = 2000;

async function copy(command) {
  getSelection().selectAllChildren(command);
  try {
    await navigator.clipboard.writeText(command.textContent);
    return true;
  } catch {
    // Plain http has no navigator.clipboard, and a frame may be denied it.
    return document.execCommand("copy");
  }
}

function addCopyButton(command) {
  const button = element("button", "", "Copy");
  let reset;
  button.type = "button";
  button.setAttribute("aria-live", "polite");
  button.addEventListener("click", async () => {
    button.textContent = (await copy(command)) ? "Copied" : "Selected: copy it yourself";
    clearTimeout(reset);
    reset = setTimeout(() => (button.textContent = "Copy"), CONFIRMATION_MS);
  });
  command.tabIndex = 0;
  command.addEventListener("focus", () => getSelection().selectAllChildren(command));
  const frame = element("div", "command");
  command.replaceWith(frame);
  frame.append(command, button);
}

document.querySelectorAll("pre").forEach(addCopyButton);
