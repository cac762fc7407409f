// Adds the site's own routes to a rule's paths, and puts an offered fix in place of a path.
"use strict";
document.addEventListener("DOMContentLoaded", () => {
  const MOST_OFFERED = 8;
  const paths = document.getElementById("id_paths");
  if (!paths) return;
  const picker = document.getElementById("rl-picker").content.firstElementChild.cloneNode(true);
  const [search, offers] = picker.children;
  const routes = JSON.parse(picker.dataset.routes);
  paths.after(picker);

  function change(text) {
    paths.value = text;
    paths.dispatchEvent(new Event("input", { bubbles: true }));
  }

  function offer([pattern, name]) {
    const item = document.createElement("li");
    const button = item.appendChild(document.createElement("button"));
    Object.assign(button, { type: "button", className: "button rl-small", textContent: pattern });
    item.append(` ${name}`);
    button.addEventListener("click", () => {
      change([...new Set([...paths.value.split("\n"), pattern])].join("\n").trim());
      item.remove();
      search.focus();
    });
    return item;
  }

  search.addEventListener("input", () => {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const fits = (route) => words.every((word) => route.join(" ").toLowerCase().includes(word));
    const found = words.length ? routes.filter(fits).sort(([a], [b]) => a.length - b.length) : [];
    offers.replaceChildren(...found.slice(0, MOST_OFFERED).map(offer));
    if (words.length && !found.length) offers.appendChild(document.createElement("li")).append(offers.dataset.none);
  });
  search.addEventListener("keydown", (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault(); // It would save the form.
    offers.querySelector("button")?.click();
  });

  for (const button of document.querySelectorAll("[data-fix]")) {
    button.addEventListener("click", () => {
      const isIt = (word) => word === button.dataset.path || `/${word}` === button.dataset.path;
      change(paths.value.replace(/[^\s,;"']+/g, (word) => (isIt(word) ? button.dataset.fix : word)));
      button.closest("section").remove();
      paths.focus();
    });
  }
});
