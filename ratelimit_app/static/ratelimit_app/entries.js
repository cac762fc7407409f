// Sends a long pasted list as a file, because Django refuses a field of over 2.5 MB.
"use strict";
document.addEventListener("formdata", ({ formData }) => {
  const pasted = formData.get("addresses");
  if (!pasted || pasted.length < 100000) return;
  formData.set("file", new Blob([pasted, "\n", formData.get("file") ?? ""]), "pasted.txt");
  formData.set("addresses", "");
}, true);
