# Whimbrel for CPUs. This image has not been built yet; docs/install.md has the commands.

FROM python:3.11-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
ENV PATH=/opt/whimbrel/bin:$PATH PIP_NO_CACHE_DIR=1
RUN python -m venv /opt/whimbrel
COPY . /source
RUN pip install /source

FROM python:3.11-slim-bookworm
COPY --from=build /opt/whimbrel /opt/whimbrel
# A new volume takes the owner of the folder that it covers, so that folder must exist.
RUN useradd --create-home --uid 1000 whimbrel && install -d -o whimbrel -g whimbrel /home/whimbrel/.cache
USER 1000
WORKDIR /home/whimbrel
# Loopback in a container reaches nobody. Who may connect is decided by `docker run -p` and WHIMBREL_API_KEY.
ENV PATH=/opt/whimbrel/bin:$PATH WHIMBREL_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["whimbrel"]
CMD ["--help"]
