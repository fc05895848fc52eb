# examples/many_workers.py on Kubeflow. This file has NOT been run on a Kubernetes cluster; the tests
# run the TF_CONFIG that it leads to.
#
# Kubeflow sets TF_CONFIG, and its PS tasks become the table servers. They listen beyond loopback,
# so they need the job's token:
#   kubectl create secret generic tf-ps --from-literal=token="$(openssl rand -hex 32)"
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
                - name: TF_PS_TOKEN
                  valueFrom:
                    secretKeyRef: {name: tf-ps, key: token}
    Worker:
      replicas: 4
      restartPolicy: OnFailure
      template: *pod
