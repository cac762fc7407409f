// Everything shown comes from the responses' own headers, as any client would read them.

const HISTORY_LENGTH = 30;
const SECONDS_A_DAY = 86400;
const latest = new Map(); // For each card: its last response's headers, and when they came.

// '"api";q=5;w=60, "login";q=3' becomes Map {"api" => {q: 5, w: 60}, "login" => {q: 3}}.
function parseItems(header) {
  const items = new Map();
  for (const [, name, parameters] of (header ?? "").matchAll(/"([^"]+)"([^,]*)/g)) {
    const numbers = [...parameters.matchAll(/(\w+)=(\d+)/g)];
    items.set(name, Object.fromEntries(numbers.map(([, key, value]) => [key, Number(value)])));
  }
  return items;
}

// What a limit has left after so many seconds. The demo's limits under a day are token buckets.
function leftAfter(seconds, { q: amount, w: period }, { r: left, t: wait }) {
  if (!period) return amount; // Slots, which are free again once the response has come.
  if (seconds < wait || left >= amount) return left;
  if (period >= SECONDS_A_DAY) return amount;
  return Math.min(amount, left + 1 + Math.floor(((seconds - wait) * amount) / period));
}

function inWords(seconds) {
  const units = [[SECONDS_A_DAY, "days"], [3600, "hours"], [60, "min"]];
  const [size, unit] = units.find(([size]) => seconds > 2 * size) ?? [1, "s"];
  return `${Math.ceil(seconds / size)} ${unit}`;
}

function showMeters(card) {
  const { headers, at } = latest.get(card);
  const seconds = (Date.now() - at) / 1000;
  const policies = parseItems(headers.get("RateLimit-Policy"));
  const meters = [...parseItems(headers.get("RateLimit"))].map(([name, state]) => {
    const left = leftAfter(seconds, policies.get(name), state);
    const size = Math.max(policies.get(name).q, left); // A burst can exceed the quota.
    const row = document.querySelector("#meter").content.cloneNode(true);
    row.querySelector(".name").textContent = name;
    row.querySelector(".left").textContent = `${left.toLocaleString()} of ${size.toLocaleString()}`;
    Object.assign(row.querySelector("meter"), { max: size, value: left });
    return row;
  });
  // A rule that guards against guessing does not tell its quota.
  const otherwise = headers.has("Retry-After") ? "Refused by a rule that hides its quota." : "No limit was reported.";
  card.querySelector(".meters").replaceChildren(...(meters.length ? meters : [otherwise]));

  const status = card.querySelector(".status");
  if (status.dataset.outcome === "refused" && headers.has("Retry-After")) {
    const wait = Math.ceil(headers.get("Retry-After") - seconds);
    status.textContent = wait > 0 ? `429: retry after ${inWords(wait)}` : "Ready to retry";
    if (wait <= 0) status.dataset.outcome = "allowed";
  }
}

function showOutcome(card, outcome, text) {
  const status = card.querySelector(".status");
  status.textContent = text;
  status.dataset.outcome = outcome;

  const history = card.querySelector(".history");
  history.appendChild(document.createElement("span")).dataset.outcome = outcome;
  if (history.children.length > HISTORY_LENGTH) history.firstChild.remove();
}

function showResponse(card, response, body) {
  const summary = `${response.status} ${response.statusText}`;
  if (response.status === 429) {
    showOutcome(card, "refused", "429");
  } else {
    showOutcome(card, response.ok ? "allowed" : "failed", summary);
  }
  latest.set(card, { headers: response.headers, at: Date.now() });
  showMeters(card);

  const headers = [...response.headers]
    .filter(([name]) => /ratelimit|retry-after/.test(name))
    .map(([name, value]) => `${name}: ${value}`);
  document.querySelector("#last-response").textContent = [summary, ...headers, "", body].join("\n");
}

async function send(card, count) {
  const { method, url, body } = document.querySelector("[name=request]:checked").dataset;
  const headers = { Accept: "application/json", "Content-Type": "application/json" };
  if (card.dataset.authorization) headers.Authorization = card.dataset.authorization;
  try {
    for (let sent = 0; sent < count; sent++) {
      // Without cookies, so that being signed in to the admin does not change who is calling.
      const response = await fetch(url, { method, headers, body, credentials: "omit" });
      showResponse(card, response, await response.text());
      await new Promise((resume) => setTimeout(resume, 60)); // Slow enough to watch.
    }
  } catch (error) {
    showOutcome(card, "failed", `No answer: ${error.message}`);
  }
}

for (const button of document.querySelectorAll("[data-count]")) {
  button.addEventListener("click", () => send(button.closest(".caller"), Number(button.dataset.count)));
}
setInterval(() => [...latest.keys()].forEach(showMeters), 500);
