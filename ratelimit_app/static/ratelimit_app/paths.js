// Adds the site's own routes to a rule's paths, and puts an offered fix in place of an entry.
"use strict";
document.addEventListener("DOMContentLoaded", () => {
  const MOST_OFFERED = 8;
  const paths = document.getElementById("id_paths");
  if (!paths) return;
  const picker = document.getElementById("rl-picker").content.firstElementChild.cloneNode(true);
  const [search, offers] = picker.children;
  const routes = JSON.parse(picker.dataset.routes);
  paths.after(picker);

  function change(field, lines) {
    field.value = [...new Set(lines)].join("\n").trim();
    field.dispatchEvent(new Event("input", { bubbles: true }));
  }

  function offer([pattern, name]) {
    const item = document.createElement("li");
    const button = item.appendChild(document.createElement("button"));
    Object.assign(button, { type: "button", className: "button rl-small", textContent: pattern });
    item.append(` ${name}`);
    button.addEventListener("click", () => {
      change(paths, [...paths.value.split("\n"), pattern]);
      search.name = ""; // The search has been used, so the form need not ask about it.
      item.remove();
      search.focus();
    });
    return item;
  }

  function find() {
    search.name = "unpicked";
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const fits = (route) => words.every((word) => route.join(" ").toLowerCase().includes(word));
    const found = words.length ? routes.filter(fits).sort(([a], [b]) => a.length - b.length) : [];
    offers.replaceChildren(...found.slice(0, MOST_OFFERED).map(offer));
    if (words.length && !found.length) offers.appendChild(document.createElement("li")).append(offers.dataset.none);
  }

  find();
  search.addEventListener("input", find);
  search.addEventListener("keydown", (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault(); // It would save the form.
    offers.querySelector("button")?.click();
  });

  for (const button of document.querySelectorAll("[data-fix]")) {
    button.addEventListener("click", () => {
      const { path, fix } = button.dataset;
      const field = document.getElementById(button.dataset.field);
      change(field, field.value.split("\n").map((line) => (line.trim() === path ? fix : line)));
      button.closest("section").remove();
      field.focus();
    });
  }
});
