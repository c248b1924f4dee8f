# The image of the head and of the nodes. From the repository's root:
#   docker build -f deploy/Dockerfile -t shoal .
# Workers run the interpreter of the program that calls them, by its path, so put your own libraries in this image too.
ARG BASE=python:3.11-slim
FROM ${BASE}

COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY src /source/src
RUN pip install --no-cache-dir --constraint /source/constraints.txt '/source[kubernetes]' && rm -r /source

RUN useradd --uid 1000 --create-home shoal
USER 1000
WORKDIR /home/shoal
CMD ["shoal", "--help"]
