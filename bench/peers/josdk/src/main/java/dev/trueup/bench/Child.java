package dev.trueup.bench;

import io.fabric8.kubernetes.api.model.HasMetadata;
import io.fabric8.kubernetes.api.model.ObjectMeta;
import io.fabric8.kubernetes.api.model.ObjectMetaBuilder;
import io.javaoperatorsdk.operator.api.reconciler.Context;
import io.javaoperatorsdk.operator.api.reconciler.ResourceOperations.Options;
import io.javaoperatorsdk.operator.processing.event.ResourceID;
import io.javaoperatorsdk.operator.processing.event.source.informer.InformerEventSource;
import java.util.Optional;
import java.util.function.Function;
import java.util.function.Predicate;

/**
 * Keeps one object as it should be. The SDK's generic matcher needs managedFields and costs far
 * more than comparing fields, so the caller says what is current.
 */
final class Child {
  private Child() {}

  static <R extends HasMetadata, P extends HasMetadata> R ensure(
      Context<P> context,
      InformerEventSource<R, P> source,
      ResourceID id,
      Predicate<R> current,
      Function<ObjectMeta, R> desired) {
    Optional<R> live = source.get(id).filter(current);
    if (live.isPresent()) {
      return live.get();
    }
    var metadata =
        new ObjectMetaBuilder()
            .withName(id.getName())
            .withNamespace(id.getNamespace().orElseThrow())
            .withLabels(Peer.LABELS);
    return context
        .resourceOperations()
        .serverSideApply(desired.apply(metadata.build()), source, Options.forceFilterEvents());
  }
}
