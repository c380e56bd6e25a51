"""OpenTelemetry traces as cases: OTLP's messages, and the GenAI and OpenInference attributes."""
