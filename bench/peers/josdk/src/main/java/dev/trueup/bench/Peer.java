package dev.trueup.bench;

import io.fabric8.kubernetes.api.model.HasMetadata;
import io.fabric8.kubernetes.api.model.Pod;
import io.fabric8.kubernetes.client.informers.cache.ItemStore;
import io.javaoperatorsdk.operator.Operator;
import io.javaoperatorsdk.operator.api.config.informer.InformerEventSourceConfiguration;
import io.javaoperatorsdk.operator.api.reconciler.Reconciler;
import io.javaoperatorsdk.operator.processing.event.source.informer.TransformingItemStore;
import java.util.Map;

/** The benchmark's operators, written on Java Operator SDK. The first argument picks one. */
public final class Peer {
  /** All peers share the field manager and the label, so they can share a settled cluster. */
  static final String FIELD_MANAGER = "peer";

  static final Map<String, String> LABELS = Map.of("app.kubernetes.io/managed-by", FIELD_MANAGER);
  static final String SELECTOR = "app.kubernetes.io/managed-by=" + FIELD_MANAGER;
  private static final long LIST_PAGE = 500;

  private Peer() {}

  static void main(String[] args) throws InterruptedException {
    var operator =
        new Operator(settings ->
            settings
                .withConcurrentReconciliationThreads(16)
                .withCloneSecondaryResourcesWhenGettingFromCache(false));
    switch (args.length > 0 ? args[0] : "") {
      case "cache" -> cachePods(operator);
      case "webpage" -> start(operator, new Pages(), stripped());
      case "aggregate" -> start(operator, new Gateway(), stripped());
      default -> throw new IllegalArgumentException("name a mode: cache, webpage or aggregate");
    }
    Thread.currentThread().join();
  }

  private static void cachePods(Operator operator) {
    ItemStore<Pod> pods = stripped();
    start(operator, new PodCache(), pods);
    IO.println("saw " + pods.get("default/marker").getMetadata().getResourceVersion());
  }

  private static <P extends HasMetadata> void start(
      Operator operator, Reconciler<P> reconciler, ItemStore<P> store) {
    operator.register(
        reconciler,
        settings ->
            settings
                .withFieldManager(FIELD_MANAGER)
                .withInformerListLimit(LIST_PAGE)
                .withItemStore(store));
    operator.start();
    IO.println("synced");
  }

  /** An informer for a secondary kind, with paged lists and no managedFields. */
  static <R extends HasMetadata> InformerEventSourceConfiguration.Builder<R> informer(
      Class<R> kind, Class<? extends HasMetadata> primary) {
    return InformerEventSourceConfiguration.from(kind, primary)
        .withInformerListLimit(LIST_PAGE)
        .withItemStore(stripped());
  }

  private static <R extends HasMetadata> ItemStore<R> stripped() {
    return new TransformingItemStore<>(object -> {
      object.getMetadata().setManagedFields(null);
      return object;
    });
  }
}
