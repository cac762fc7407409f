// Keeps the dashboard up to date, and says so when it cannot.
"use strict";
document.addEventListener("DOMContentLoaded", () => {
  // Back then opens the form again. A browser refuses to repeat the post that led here.
  if (document.querySelector(`form[action="${location.pathname}"]`)) history.replaceState(null, "", location.href);

  const live = document.getElementById("rl-live");
  const wanted = document.getElementById("rl-refresh");
  const stale = document.getElementById("rl-stale");
  if (!live) return;
  let updatedAt = new Date();

  const focusable = () => [...live.querySelectorAll("a, [tabindex]")];
  const isSelecting = () => !getSelection().isCollapsed && getSelection().getRangeAt(0).intersectsNode(live);
  const tables = () => [...live.querySelectorAll(".rl-table")];

  function show(page) {
    const focused = focusable().indexOf(document.activeElement);
    const scrolled = tables().map((table) => table.scrollLeft);
    const above = [];
    for (let each = live; each; each = each.parentElement) above.push([each, each.scrollTop]);

    live.replaceChildren(...page.getElementById("rl-live").childNodes);
    document.getElementById("rl-notices")?.replaceWith(page.getElementById("rl-notices"));

    tables().forEach((table, index) => (table.scrollLeft = scrolled[index] ?? 0));
    for (const [each, top] of above) each.scrollTop = top;
    focusable()[focused]?.focus({ preventScroll: true });
    updatedAt = new Date();
    stale.hidden = true;
  }

  function warn(reason) {
    stale.textContent = reason.replace("{time}", updatedAt.toLocaleTimeString());
    stale.hidden = false;
    document.getElementById("rl-health")?.remove();
  }

  async function refresh() {
    try {
      if (!wanted.checked || document.hidden || isSelecting()) return;
      const response = await fetch(location.href, { signal: AbortSignal.timeout(10000) });
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      if (isSelecting()) return;
      if (page.getElementById("rl-live")) show(page);
      else warn(response.redirected ? stale.dataset.signedOut : stale.dataset.unreachable);
    } catch {
      warn(stale.dataset.unreachable);
    } finally {
      setTimeout(refresh, 5000);
    }
  }

  setTimeout(refresh, 5000);
});
