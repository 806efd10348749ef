"""One Keras model behind a threaded web server, served from every GPU.

KERAS_BACKEND=theano python keras_server.py [all | cuda0,cuda1 | cpu] [PORT]
curl -d '[[1, 2, 3, 4]]' localhost:8000
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from threadctx import PoolFullError
from threadctx.integrations.keras import ModelPool
from threadctx.integrations.theano import use

gpus = sys.argv[1] if len(sys.argv) > 1 else "all"
use("cuda0" if gpus == "all" else gpus.split(",")[0])

import keras  # noqa: E402

np.random.seed(0)  # a real server would load its weights
model = keras.Sequential(
    [
        keras.layers.Dense(256, activation="relu", input_shape=(4,)),
        keras.layers.Dense(10, activation="softmax"),
    ]
)
pool = ModelPool(model, devices=gpus, replay=True, max_batch_size=64, max_waiting=512)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        try:
            rows = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))))
            status, answer = 200, pool.predict(np.array(rows, "float32")).tolist()
        except (TypeError, ValueError) as error:
            status, answer = 400, {"error": f"Send rows of four numbers as JSON. {error}"}
        except PoolFullError as error:
            status, answer = 503, {"error": str(error)}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


class Server(ThreadingHTTPServer):
    request_queue_size = 128


with Server(("127.0.0.1", int(sys.argv[2]) if len(sys.argv) > 2 else 8000), Handler) as server:
    print(f"Listening on port {server.server_port}", flush=True)
    server.serve_forever()
