# examples/many_workers.py on Kubeflow. This file has NOT been run on a Kubernetes cluster; the tests
# run its commands, and its variables with the TF_CONFIG and the names that it leads to.
#
# Kubeflow sets TF_CONFIG, and its PS tasks become the table servers. They listen beyond loopback,
# so they need a token, and a certificate for their names, such as many-workers-ps-0.NAMESPACE.svc.
# If the operator has a CUSTOM_CLUSTER_DOMAIN, add that after `svc`.
#   (umask 077; openssl rand -hex 32 > tokens)
#   openssl req -x509 -newkey rsa:3072 -nodes -days 365 -subj /CN=tf_ps \
#       -addext "subjectAltName=DNS:*.$NAMESPACE.svc" -keyout server.key -out server.pem
#   kubectl -n "$NAMESPACE" create secret generic tf-ps --from-file=tokens,server.pem,server.key
# On a trusted network, one variable can replace the three for TLS:
#   {name: TF_PS_SERVER_OPTIONS, value: --insecure}
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: many-workers
spec:
  successPolicy: AllWorkers
  runPolicy:
    cleanPodPolicy: Running  # or the servers of a failed job would stay
  tfReplicaSpecs:
    PS:
      replicas: 2
      restartPolicy: Never
      template: &pod
        metadata:
          # Istio's sidecar would keep a finished pod running. Its older releases read the annotation.
          labels: {sidecar.istio.io/inject: "false"}
          annotations: {sidecar.istio.io/inject: "false"}
        spec:
          containers:
            - name: tensorflow
              image: YOUR_IMAGE_WITH_TF_PS
              command: [python, examples/many_workers.py]
              env:
                - {name: TF_PS_TOKEN_FILE, value: /secrets/tokens}
                - {name: TF_PS_TLS_CERT, value: /secrets/server.pem}
                - {name: TF_PS_TLS_KEY, value: /secrets/server.key}
                - {name: TF_PS_TLS_CA, value: /secrets/server.pem}
              volumeMounts:
                - {name: secrets, mountPath: /secrets, readOnly: true}
          volumes:
            - {name: secrets, secret: {secretName: tf-ps}}
    Worker:
      replicas: 4
      restartPolicy: OnFailure
      template: *pod
