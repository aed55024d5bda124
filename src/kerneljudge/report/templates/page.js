"use strict";
const byId = (id) => document.getElementById(id);

// A listing's removed lines and error notes are other elements, so this is the source itself.
const sourceOf = (id) => [...byId(id).querySelectorAll("code, ins")].map((line) => line.textContent).join("");

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Plain HTTP has no clipboard API.
  document.addEventListener("copy", (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  }, { once: true });
  document.execCommand("copy");
}

const actions = {
  async copy(button, id) {
    button.textContent = await copy(sourceOf(id)).then(() => "Copied", () => "Not allowed");
    setTimeout(() => (button.textContent = "Copy"), 1500);
  },
  save(button, id) {
    const href = URL.createObjectURL(new Blob([sourceOf(id)]));
    Object.assign(document.createElement("a"), { href, download: button.dataset.file }).click();
  },
  expand(button, id) {
    const open = button.textContent === "Expand all";
    for (const part of byId(id).querySelectorAll(open ? "details:not(.code *)" : ".turn")) part.open = open;
    button.textContent = open ? "Collapse all" : "Expand all";
  },
  themeSwitch() {
    const dark = getComputedStyle(document.documentElement).colorScheme === "dark";
    setTheme(dark ? "light" : "dark");
  },
};

// Without a theme, this applies the one chosen before. A browser may forbid storage.
function setTheme(theme) {
  try {
    if (theme) localStorage.kerneljudgeTheme = theme;
    else theme = localStorage.kerneljudgeTheme;
  } catch {}
  if (theme) document.documentElement.style.colorScheme = theme;
}

function reveal(hash) {
  const target = byId(hash.slice(1));
  for (let part = target; part; part = part.parentElement) if (part.tagName === "DETAILS") part.open = true;
  target?.scrollIntoView({ block: target.dataset.n ? "center" : "start" });
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  for (const [name, value] of Object.entries(button?.dataset ?? {})) actions[name]?.(button, value);
  const link = event.target.closest("a[href^='#']");
  if (link) setTimeout(reveal, 0, link.hash);
});
addEventListener("hashchange", () => reveal(location.hash));
setTheme();
reveal(location.hash);
