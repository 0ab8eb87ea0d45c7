FROM python:3.12-slim
WORKDIR /app
RUN seq 100 >numbers
