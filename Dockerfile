FROM python:3.11-slim AS build
RUN python -m venv /opt/evalq
WORKDIR /src
COPY . .
RUN /opt/evalq/bin/pip install --no-cache-dir -c requirements.lock '.[all]'

FROM python:3.11-slim
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home --uid 10001 evalq \
    && install -d -o evalq -g evalq /home/evalq/models
COPY --from=build /opt/evalq /opt/evalq
ENV PATH=/opt/evalq/bin:$PATH \
    HF_HOME=/home/evalq/models \
    PYTHONUNBUFFERED=1
USER 10001
WORKDIR /home/evalq
CMD ["evalq", "worker"]
