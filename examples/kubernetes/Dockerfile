# docs/deployment.md says how to put the wheel and the package beside this file.

FROM python:3.11-slim AS router
RUN pip install --no-cache-dir vllm-router==0.1.17
USER 65534
ENTRYPOINT ["vllm-router"]

FROM python:3.11-slim AS server
COPY aotpack-*.whl /tmp/
RUN pip install --no-cache-dir /tmp/aotpack-*.whl
COPY --chmod=644 model.pkg /model.pkg
USER 65534
ENTRYPOINT ["aotpack", "run", "/model.pkg"]
