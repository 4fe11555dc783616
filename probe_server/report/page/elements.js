// Builds elements for the scripts that follow. Data only ever becomes text nodes, never markup.
"use strict";

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}
