# examples/many_workers.py on Kubeflow. This file has NOT been run on a Kubernetes cluster; the tests
# run the TF_CONFIG that it leads to.
#
# Kubeflow sets TF_CONFIG, and its PS tasks become the table servers. They listen beyond loopback,
# so they need a token, and a certificate for their names in TF_CONFIG (see docs/servers.md):
#   kubectl create secret generic tf-ps --from-file=tokens,server.pem,server.key
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: many-workers
spec:
  successPolicy: AllWorkers
  tfReplicaSpecs:
    PS:
      replicas: 2
      restartPolicy: Never
      template: &pod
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
