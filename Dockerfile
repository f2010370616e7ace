ARG BASE_IMAGE=python:3.13-slim

FROM ${BASE_IMAGE} AS build
WORKDIR /source
COPY deploy/requirements.txt .
RUN python -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir -r requirements.txt
COPY pyproject.toml README.md ./
COPY proxy proxy
RUN /opt/venv/bin/pip install --no-cache-dir --no-deps . && /opt/venv/bin/pip check \
    && /opt/venv/bin/pip uninstall --yes pip setuptools

FROM ${BASE_IMAGE}
COPY --from=build /opt/venv /opt/venv
# PYTHONMALLOC: Python's own allocator would keep a burst's memory.
ENV PATH=/opt/venv/bin:$PATH PYTHONMALLOC=malloc THINK_PROXY_HOST=0.0.0.0 THINK_PROXY_PORT=8081
USER 10001:10001
EXPOSE 8081
HEALTHCHECK --interval=10s --timeout=5s --start-period=10s CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['THINK_PROXY_PORT'])); c.request('GET', '/_proxy/health'); assert c.getresponse().status == 200"]
ENTRYPOINT ["think-proxy"]
