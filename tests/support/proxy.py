"""A real gRPC server in front of real Triton, as a deployment's proxy would be."""

import datetime
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ipaddress import ip_address
from types import SimpleNamespace

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from tritonclient.grpc import service_pb2


@contextmanager
def start_proxy(upstream, *, tls=None, token=None, before_infer=None, route=None):
    """Yields its `url`, and the `requests` for inference that reached it.

    `route` may give a method's name another address than `upstream`, as a balancer would.
    """
    requests = []
    channels = {}

    class Forward(grpc.GenericRpcHandler):
        def service(self, details):
            def forward(request, context):
                if (
                    token
                    and dict(context.invocation_metadata()).get("authorization")
                    != f"Bearer {token}"
                ):
                    context.abort(grpc.StatusCode.UNAUTHENTICATED, "bad token")
                if details.method.endswith("ModelInfer"):
                    requests.append(service_pb2.ModelInferRequest.FromString(request))
                    if before_infer:
                        before_infer(context)
                address = (route and route(details.method.rpartition("/")[2])) or upstream
                if address not in channels:
                    channels[address] = grpc.insecure_channel(address)
                try:
                    return channels[address].unary_unary(details.method)(request)
                except grpc.RpcError as error:
                    context.abort(error.code(), error.details())

            return grpc.unary_unary_rpc_method_handler(forward)

    server = grpc.server(ThreadPoolExecutor(32), [Forward()])
    port = (
        server.add_secure_port("127.0.0.1:0", tls)
        if tls
        else server.add_insecure_port("127.0.0.1:0")
    )
    server.start()
    try:
        yield SimpleNamespace(url=f"127.0.0.1:{port}", requests=requests)
    finally:
        server.stop(0).wait()
        for channel in channels.values():
            channel.close()


def create_self_signed_certificate(directory, name):
    """Write a certificate for 127.0.0.1 and its key, and return their paths."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    names = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
        .add_extension(names, critical=False)
        .sign(key, hashes.SHA256())
    )
    paths = directory / f"{name}.pem", directory / f"{name}.key"
    pem = serialization.Encoding.PEM
    paths[0].write_bytes(certificate.public_bytes(pem))
    paths[1].write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return paths
