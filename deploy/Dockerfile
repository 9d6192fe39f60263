# From the repository's root: docker build --file deploy/Dockerfile --tag opticdisc .
FROM python:3.14-slim AS build
COPY . /source
# The pins are complete. --no-deps omits pyjpegls, which is unused and would need a C++ compiler.
RUN python -m venv /opt/opticdisc && /opt/opticdisc/bin/pip install --no-cache-dir --no-deps \
    --requirement /source/deploy/constraints.txt /source

FROM python:3.14-slim
COPY --from=build /opt/opticdisc /opt/opticdisc
RUN useradd --uid 10001 --create-home opticdisc
USER 10001
WORKDIR /home/opticdisc
ENV PATH=/opt/opticdisc/bin:$PATH
ENTRYPOINT ["opticdisc"]
CMD ["--help"]
