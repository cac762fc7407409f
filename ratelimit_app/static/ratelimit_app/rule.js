// Updates the rule's summary while the form is being filled in, and keeps edits from being lost.
"use strict";
document.addEventListener("DOMContentLoaded", () => {
  const summary = document.getElementById("rl-summary");
  if (!summary) return;
  const form = summary.closest("form");
  let timer;
  let latest;
  let isEdited = "isEdited" in summary.dataset;

  async function preview() {
    const request = (latest = fetch(summary.dataset.preview, { method: "POST", body: new FormData(form) }));
    const response = await request;
    const html = await response.text();
    if (request === latest && response.ok && !response.redirected) summary.innerHTML = html;
  }

  function soon() {
    isEdited = true;
    clearTimeout(timer);
    timer = setTimeout(preview, 300);
  }

  // Another period replaces only the activity, so the form stays as it is.
  async function showPeriod(link) {
    const page = new DOMParser().parseFromString(await (await fetch(link.href)).text(), "text/html");
    const activity = page.querySelector(".rl-activity");
    if (!activity) return;
    document.querySelector(".rl-activity").replaceWith(activity);
    activity.querySelector("[aria-current]").focus({ preventScroll: true });
  }

  document.addEventListener("click", (event) => {
    const control = event.target.closest("a, button");
    if (control?.closest(".rl-activity .rl-periods")) {
      event.preventDefault();
      showPeriod(control);
    } else if (control?.matches(".grp-remove-handler, .grp-delete-handler")) {
      soon(); // Grappelli sends no event for these.
    } else if (control?.closest("[data-leaves-form], .rl-activity") && isEdited) {
      if (!confirm(summary.dataset.unsaved)) event.preventDefault();
    }
  }, true);
  if ("isStale" in summary.dataset) preview();
  form.addEventListener("input", soon);
  document.addEventListener("formset:removed", soon);
});
