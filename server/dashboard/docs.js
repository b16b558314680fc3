// Starts Swagger UI. Left to itself, it would have a public validator fetch the description.
SwaggerUIBundle({ url: "openapi.json", dom_id: "#api", validatorUrl: null });
