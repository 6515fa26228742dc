package dev.trueup.bench;

import io.fabric8.kubernetes.api.model.Condition;
import io.fabric8.kubernetes.api.model.ConfigMap;
import io.fabric8.kubernetes.api.model.ConfigMapBuilder;
import io.fabric8.kubernetes.api.model.HasMetadata;
import io.fabric8.kubernetes.api.model.ObjectMeta;
import io.fabric8.kubernetes.api.model.ObjectMetaBuilder;
import io.fabric8.kubernetes.api.model.Service;
import io.fabric8.kubernetes.api.model.apps.Deployment;
import io.fabric8.kubernetes.api.model.networking.v1.Ingress;
import io.fabric8.kubernetes.api.model.networking.v1.IngressBuilder;
import io.javaoperatorsdk.operator.api.reconciler.Context;
import io.javaoperatorsdk.operator.api.reconciler.ControllerConfiguration;
import io.javaoperatorsdk.operator.api.reconciler.EventSourceContext;
import io.javaoperatorsdk.operator.api.reconciler.Reconciler;
import io.javaoperatorsdk.operator.api.reconciler.UpdateControl;
import io.javaoperatorsdk.operator.processing.event.ResourceID;
import io.javaoperatorsdk.operator.processing.event.source.EventSource;
import io.javaoperatorsdk.operator.processing.event.source.SecondaryToPrimaryMapper;
import io.javaoperatorsdk.operator.processing.event.source.informer.InformerEventSource;
import io.javaoperatorsdk.operator.processing.event.source.informer.Mappers;
import java.time.Instant;
import java.time.temporal.ChronoUnit;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.function.Function;
import java.util.function.Predicate;

/** Serves each WebPage. */
@ControllerConfiguration
public final class Pages implements Reconciler<WebPage> {
  private static final String THEME_INDEX = "theme";

  private InformerEventSource<ConfigMap, WebPage> configMaps;
  private InformerEventSource<Deployment, WebPage> deployments;
  private InformerEventSource<Service, WebPage> services;
  private InformerEventSource<Ingress, WebPage> ingresses;

  @Override
  public List<EventSource<?, WebPage>> prepareEventSources(EventSourceContext<WebPage> context) {
    var pages = context.getPrimaryCache();
    pages.addIndexer(
        THEME_INDEX,
        page -> List.of(page.getMetadata().getNamespace() + "/" + page.getSpec().theme()));
    SecondaryToPrimaryMapper<ConfigMap> owners = Mappers.fromOwnerReferences(WebPage.class);
    var ownedOrNamed =
        Peer.informer(ConfigMap.class, WebPage.class)
            .withSecondaryToPrimaryMapper(configMap -> {
              var woken = new HashSet<>(owners.toPrimaryResourceIDs(configMap));
              var theme =
                  configMap.getMetadata().getNamespace() + "/" + configMap.getMetadata().getName();
              pages
                  .byIndex(THEME_INDEX, theme)
                  .forEach(page -> woken.add(ResourceID.fromResource(page)));
              return woken;
            });
    configMaps = new InformerEventSource<>(ownedOrNamed.build(), context);
    deployments = owned(Deployment.class, context);
    services = owned(Service.class, context);
    ingresses = owned(Ingress.class, context);
    return List.of(configMaps, deployments, services, ingresses);
  }

  private static <R extends HasMetadata> InformerEventSource<R, WebPage> owned(
      Class<R> kind, EventSourceContext<WebPage> context) {
    return new InformerEventSource<>(
        Peer.informer(kind, WebPage.class).withLabelSelector(Peer.SELECTOR).build(), context);
  }

  @Override
  public UpdateControl<WebPage> reconcile(WebPage page, Context<WebPage> context) {
    var spec = page.getSpec();
    var name = page.getMetadata().getName();
    var nginx = new Nginx(name, spec.replicas(), "html", name + "-html", "/usr/share/nginx/html");
    own(context, services, name, nginx::matches, nginx::service);
    var css = "";
    if (spec.theme() != null) {
      var theme = configMaps.get(new ResourceID(spec.theme(), page.getMetadata().getNamespace()));
      if (theme.isEmpty()) {
        return report(page, 0, false, "ThemeMissing");
      }
      css = theme.get().getData().getOrDefault("style.css", "");
    }
    var data = Map.of("index.html", spec.html(), "style.css", css);
    own(
        context,
        configMaps,
        nginx.configMap(),
        live -> data.equals(live.getData()),
        metadata -> new ConfigMapBuilder().withMetadata(metadata).withData(data).build());
    var server = own(context, deployments, name, nginx::matches, nginx::deployment);
    var status = server.getStatus();
    int replicas = status == null ? 0 : Objects.requireNonNullElse(status.getReadyReplicas(), 0);
    var ready =
        status != null
            && server.getMetadata().getGeneration().equals(status.getObservedGeneration())
            && replicas == spec.replicas();
    if (!spec.exposed()) {
      ingresses
          .get(ResourceID.fromResource(page))
          .filter(live -> live.hasOwnerReferenceFor(page))
          .ifPresent(live -> context.getClient().resource(live).delete());
    } else if (ready) {
      own(
          context,
          ingresses,
          name,
          live -> live.getSpec().equals(ingress(live.getMetadata()).getSpec()),
          Pages::ingress);
    }
    return report(page, replicas, ready, ready ? "Available" : "Progressing");
  }

  private static <R extends HasMetadata> R own(
      Context<WebPage> context,
      InformerEventSource<R, WebPage> source,
      String name,
      Predicate<R> current,
      Function<ObjectMeta, R> desired) {
    var page = context.getPrimaryResource();
    return Child.ensure(
        context,
        source,
        new ResourceID(name, page.getMetadata().getNamespace()),
        live -> live.hasOwnerReferenceFor(page) && current.test(live),
        metadata -> {
          var child = desired.apply(metadata);
          child.addOwnerReference(page).setController(true);
          return child;
        });
  }

  private static Ingress ingress(ObjectMeta metadata) {
    return new IngressBuilder()
        .withMetadata(metadata)
        .withNewSpec()
        .withNewDefaultBackend()
        .withNewService()
        .withName(metadata.getName())
        .withNewPort()
        .withNumber(80)
        .endPort()
        .endService()
        .endDefaultBackend()
        .endSpec()
        .build();
  }

  private static UpdateControl<WebPage> report(
      WebPage page, int replicas, boolean ready, String reason) {
    var conditions =
        List.of(
            condition(page, "Ready", ready, reason),
            condition(page, "Reconciling", !ready, reason),
            condition(page, "Stalled", false, reason));
    var metadata = page.getMetadata();
    var status = new WebPage.Status(replicas, metadata.getGeneration(), conditions);
    if (status.equals(page.getStatus())) {
      return UpdateControl.noUpdate();
    }
    var patch = new WebPage();
    patch.setMetadata(
        new ObjectMetaBuilder()
            .withName(metadata.getName())
            .withNamespace(metadata.getNamespace())
            .build());
    patch.setStatus(status);
    return UpdateControl.patchStatus(patch);
  }

  private static Condition condition(WebPage page, String type, boolean holds, String reason) {
    var status = holds ? "True" : "False";
    List<Condition> stored = page.getStatus() == null ? List.of() : page.getStatus().conditions();
    var since =
        stored.stream()
            .filter(old -> old.getType().equals(type) && old.getStatus().equals(status))
            .map(Condition::getLastTransitionTime)
            .findAny()
            .orElseGet(() -> Instant.now().truncatedTo(ChronoUnit.SECONDS).toString());
    return new Condition(since, "", page.getMetadata().getGeneration(), reason, status, type);
  }
}
