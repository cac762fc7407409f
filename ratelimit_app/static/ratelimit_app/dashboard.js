// Keeps the dashboard up to date, unless someone is using it.
"use strict";
document.addEventListener("DOMContentLoaded", () => {
  const live = document.getElementById("rl-live");
  const wanted = document.getElementById("rl-refresh");
  if (!live) return;

  const inUse = () => live.contains(document.activeElement) || !document.getSelection().isCollapsed;

  async function refresh() {
    try {
      if (!wanted.checked || document.hidden || inUse()) return;
      const html = await (await fetch(location.href)).text();
      const page = new DOMParser().parseFromString(html, "text/html");
      const fresh = page.getElementById("rl-live");
      if (!fresh || inUse()) return;
      live.replaceChildren(...fresh.childNodes);
      document.getElementById("rl-notices").replaceWith(page.getElementById("rl-notices"));
    } finally {
      setTimeout(refresh, 5000);
    }
  }

  setTimeout(refresh, 5000);
});
