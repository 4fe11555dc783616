apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - server.yaml
images:
  - name: npu-probe
    newName: registry.example.com/npu-probe # Where you pushed it.
    newTag: 0.1.0
