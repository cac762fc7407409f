// Solves the page's puzzle, keeps the pass in a cookie, and reloads.
// If that cannot work, the refusal under the dialog is what the visitor sees.
(async () => {
  const dialog = document.getElementById("ratelimit-challenge");
  // The page has this script twice: inline, and as a file for policies that forbid inline scripts.
  if (dialog.dataset.started) return;
  dialog.dataset.started = "yes";
  const { puzzle, target, answers, iterations, cookie, lifetime } = dialog.dataset;
  const BATCH = 50;
  const PAUSE_MS = 60000;
  const title = document.title;

  async function solve() {
    const bytes = (text) => new TextEncoder().encode(text);
    const wanted = target.match(/../g).map((pair) => parseInt(pair, 16));
    const key = await crypto.subtle.importKey("raw", bytes(puzzle), "PBKDF2", false, ["deriveBits"]);
    const fits = async (number) => {
      const how = { name: "PBKDF2", hash: "SHA-256", salt: bytes(number), iterations: +iterations };
      const hash = new Uint8Array(await crypto.subtle.deriveBits(how, key, 256));
      return hash.every((byte, index) => byte === wanted[index]);
    };
    for (let first = 0; first < answers; first += BATCH) {
      const tries = Array.from({ length: BATCH }, (_, index) => fits(first + index));
      const found = (await Promise.all(tries)).indexOf(true);
      if (found >= 0) return first + found;
    }
    throw new Error("The puzzle has no answer.");
  }

  try {
    if (!crypto.subtle || !navigator.cookieEnabled) return;
    // This tab has just earned a pass, and the site has not seen it. Another would only loop.
    if (Date.now() - sessionStorage.getItem(cookie) < PAUSE_MS) return;
    dialog.style.cssText = `box-sizing: border-box; width: 100%; height: 100%; max-width: none;
      max-height: none; padding: 30vh 1rem 0; border: 0; outline: 0; text-align: center;
      font: 1.0625rem/1.5 system-ui, sans-serif; color-scheme: light dark`;
    dialog.showModal();
    document.title = dialog.querySelector("h1").textContent;

    const pass = `${cookie}=${puzzle}.${await solve()}`;
    const secure = location.protocol === "https:" ? "; Secure" : "";
    document.cookie = `${pass}; Path=/; Max-Age=${lifetime}; SameSite=Lax${secure}`;
    if (!document.cookie.includes(pass)) throw new Error("The browser has not kept the cookie.");
    sessionStorage.setItem(cookie, Date.now());
    location.reload();
  } catch (error) {
    console.warn(error);
    dialog.close();
    document.title = title;
  }
})();
