package dev.trueup.bench;

import io.fabric8.kubernetes.api.model.ConfigMap;
import io.fabric8.kubernetes.api.model.ConfigMapBuilder;
import io.fabric8.kubernetes.api.model.HasMetadata;
import io.fabric8.kubernetes.api.model.Namespace;
import io.fabric8.kubernetes.api.model.Service;
import io.fabric8.kubernetes.api.model.apps.Deployment;
import io.fabric8.kubernetes.api.model.networking.v1.Ingress;
import io.fabric8.kubernetes.client.dsl.base.PatchContext;
import io.fabric8.kubernetes.client.dsl.base.PatchType;
import io.javaoperatorsdk.operator.api.config.informer.Field;
import io.javaoperatorsdk.operator.api.config.informer.Informer;
import io.javaoperatorsdk.operator.api.reconciler.Context;
import io.javaoperatorsdk.operator.api.reconciler.ControllerConfiguration;
import io.javaoperatorsdk.operator.api.reconciler.EventSourceContext;
import io.javaoperatorsdk.operator.api.reconciler.Reconciler;
import io.javaoperatorsdk.operator.api.reconciler.UpdateControl;
import io.javaoperatorsdk.operator.processing.event.ResourceID;
import io.javaoperatorsdk.operator.processing.event.source.EventSource;
import io.javaoperatorsdk.operator.processing.event.source.informer.InformerEventSource;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeMap;
import java.util.stream.Gatherers;
import java.util.stream.Stream;

/** Renders the Ingresses of our class. A controller needs a primary: here, its own Namespace. */
@ControllerConfiguration(
    informer = @Informer(fieldSelector = @Field(path = "metadata.name", value = "default")))
public final class Gateway implements Reconciler<Namespace> {
  private static final String CLASS_INDEX = "class";
  private static final ResourceID ID = new ResourceID("gateway", "default");
  private static final Set<ResourceID> PRIMARY = Set.of(new ResourceID("default"));
  private static final Nginx NGINX = new Nginx("gateway", 1, "conf", "gateway", "/etc/nginx");

  private InformerEventSource<Ingress, Namespace> ingresses;
  private InformerEventSource<Service, Namespace> services;
  private InformerEventSource<ConfigMap, Namespace> configMaps;
  private InformerEventSource<Deployment, Namespace> deployments;

  @Override
  public List<EventSource<?, Namespace>> prepareEventSources(
      EventSourceContext<Namespace> context) {
    ingresses = follow(Ingress.class, null, context);
    ingresses.addIndexer(
        CLASS_INDEX,
        ingress -> Stream.ofNullable(ingress.getSpec().getIngressClassName()).toList());
    services = follow(Service.class, null, context);
    configMaps = follow(ConfigMap.class, Peer.SELECTOR, context);
    deployments = follow(Deployment.class, Peer.SELECTOR, context);
    return List.of(ingresses, services, configMaps, deployments);
  }

  private static <R extends HasMetadata> InformerEventSource<R, Namespace> follow(
      Class<R> kind, String selector, EventSourceContext<Namespace> context) {
    var informer =
        Peer.informer(kind, Namespace.class)
            .withLabelSelector(selector)
            .withSecondaryToPrimaryMapper(_ -> PRIMARY);
    return new InformerEventSource<>(informer.build(), context);
  }

  @Override
  public UpdateControl<Namespace> reconcile(Namespace namespace, Context<Namespace> context) {
    var served = ingresses.byIndex(CLASS_INDEX, "trueup");
    var data = Map.of("nginx.conf", render(served));
    Child.ensure(
        context,
        configMaps,
        ID,
        live -> data.equals(live.getData()),
        metadata -> new ConfigMapBuilder().withMetadata(metadata).withData(data).build());
    var hash = Map.of("conf", Integer.toHexString(data.hashCode()));
    Child.ensure(
        context,
        deployments,
        ID,
        live ->
            NGINX.matches(live)
                && hash.equals(live.getSpec().getTemplate().getMetadata().getAnnotations()),
        metadata -> {
          var server = NGINX.deployment(metadata);
          server.getSpec().getTemplate().getMetadata().setAnnotations(hash);
          return server;
        });
    var address =
        Child.ensure(context, services, ID, NGINX::matches, NGINX::service)
            .getSpec()
            .getClusterIP();
    var status = "{\"status\":{\"loadBalancer\":{\"ingress\":[{\"ip\":\"" + address + "\"}]}}}";
    var merge = PatchContext.of(PatchType.JSON_MERGE);
    served.stream()
        .filter(ingress ->
            ingress.getStatus().getLoadBalancer().getIngress().stream()
                .noneMatch(published -> address.equals(published.getIp())))
        .gather(
            Gatherers.mapConcurrent(
                16,
                ingress ->
                    context
                        .getClient()
                        .resource(ingress)
                        .subresource("status")
                        .patch(merge, status)))
        .forEach(_ -> {});
    return UpdateControl.noUpdate();
  }

  private String render(List<Ingress> served) {
    var hosts = new TreeMap<String, StringBuilder>();
    for (var ingress : served) {
      for (var rule : ingress.getSpec().getRules()) {
        if (rule.getHost() == null || rule.getHttp() == null) {
          continue;
        }
        var locations = hosts.computeIfAbsent(rule.getHost(), _ -> new StringBuilder());
        for (var entry : rule.getHttp().getPaths()) {
          var backend = entry.getBackend().getService();
          var service =
              services.get(new ResourceID(backend.getName(), ingress.getMetadata().getNamespace()));
          if (service.isPresent()) {
            var path = entry.getPath().replace("\\", "\\\\").replace("\"", "\\\"");
            var target =
                service.get().getSpec().getClusterIP() + ":" + backend.getPort().getNumber();
            locations.append(
                "  location = \"" + path + "\" { proxy_pass http://" + target + "; }\n");
            locations.append(
                "  location \"" + path + "/\" { proxy_pass http://" + target + "; }\n");
          }
        }
      }
    }
    var conf = new StringBuilder("events {}\nhttp {\n");
    hosts.forEach((host, locations) ->
        conf.append("server {\n  listen 80;\n  server_name \"")
            .append(host)
            .append("\";\n  location / { return 404; }\n")
            .append(locations)
            .append("}\n"));
    return conf.append("}\n").toString();
  }
}
