// Starts Swagger UI, in the reader's theme. Left to itself, it would have a public validator fetch the description.

const dark = matchMedia("(prefers-color-scheme: dark)");
const followTheme = () => document.documentElement.classList.toggle("dark-mode", dark.matches);

dark.addEventListener("change", followTheme);
followTheme();
SwaggerUIBundle({ url: "openapi.json", dom_id: "#api", validatorUrl: null });
