package dev.trueup.bench;

import io.fabric8.kubernetes.api.model.ContainerBuilder;
import io.fabric8.kubernetes.api.model.ContainerPortBuilder;
import io.fabric8.kubernetes.api.model.LabelSelectorBuilder;
import io.fabric8.kubernetes.api.model.ObjectMeta;
import io.fabric8.kubernetes.api.model.ObjectMetaBuilder;
import io.fabric8.kubernetes.api.model.PodSpecBuilder;
import io.fabric8.kubernetes.api.model.PodTemplateSpec;
import io.fabric8.kubernetes.api.model.Service;
import io.fabric8.kubernetes.api.model.ServiceBuilder;
import io.fabric8.kubernetes.api.model.ServicePortBuilder;
import io.fabric8.kubernetes.api.model.ServiceSpecBuilder;
import io.fabric8.kubernetes.api.model.VolumeBuilder;
import io.fabric8.kubernetes.api.model.VolumeMountBuilder;
import io.fabric8.kubernetes.api.model.apps.Deployment;
import io.fabric8.kubernetes.api.model.apps.DeploymentBuilder;
import io.fabric8.kubernetes.api.model.apps.DeploymentSpecBuilder;
import java.util.Map;

/** An nginx that mounts one ConfigMap: its Deployment and Service, and whether live ones match. */
record Nginx(String app, int replicas, String volume, String configMap, String mountPath) {
  private static final String IMAGE = "nginx:1.29-alpine";

  Deployment deployment(ObjectMeta metadata) {
    var selector = Map.of("app", app);
    var container =
        new ContainerBuilder()
            .withName("nginx")
            .withImage(IMAGE)
            .withPorts(new ContainerPortBuilder().withContainerPort(80).build())
            .withVolumeMounts(
                new VolumeMountBuilder().withName(volume).withMountPath(mountPath).build());
    var source =
        new VolumeBuilder().withName(volume).withNewConfigMap().withName(configMap).endConfigMap();
    var pod = new PodSpecBuilder().withContainers(container.build()).withVolumes(source.build());
    var spec =
        new DeploymentSpecBuilder()
            .withReplicas(replicas)
            .withSelector(new LabelSelectorBuilder().withMatchLabels(selector).build())
            .withTemplate(
                new PodTemplateSpec(
                    new ObjectMetaBuilder().withLabels(selector).build(), pod.build()));
    return new DeploymentBuilder().withMetadata(metadata).withSpec(spec.build()).build();
  }

  Service service(ObjectMeta metadata) {
    var spec =
        new ServiceSpecBuilder()
            .withSelector(Map.of("app", app))
            .withPorts(new ServicePortBuilder().withPort(80).build());
    return new ServiceBuilder().withMetadata(metadata).withSpec(spec.build()).build();
  }

  boolean matches(Deployment live) {
    var pod = live.getSpec().getTemplate().getSpec();
    if (pod.getContainers().size() != 1 || pod.getVolumes().size() != 1) {
      return false;
    }
    var nginx = pod.getContainers().getFirst();
    var source = pod.getVolumes().getFirst().getConfigMap();
    return live.getSpec().getReplicas() == replicas
        && IMAGE.equals(nginx.getImage())
        && nginx.getPorts().size() == 1
        && nginx.getPorts().getFirst().getContainerPort() == 80
        && nginx.getVolumeMounts().size() == 1
        && mountPath.equals(nginx.getVolumeMounts().getFirst().getMountPath())
        && source != null
        && configMap.equals(source.getName());
  }

  boolean matches(Service live) {
    var spec = live.getSpec();
    return app.equals(spec.getSelector().get("app"))
        && spec.getPorts().size() == 1
        && spec.getPorts().getFirst().getPort() == 80;
  }
}
