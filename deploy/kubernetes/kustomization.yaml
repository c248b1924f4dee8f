# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: shoal
resources:
  - access.yaml
  - head.yaml
configMapGenerator:
  - name: shoal
    files:
      - shoal.toml
      - node.yaml
