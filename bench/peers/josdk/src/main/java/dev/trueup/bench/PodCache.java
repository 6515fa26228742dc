package dev.trueup.bench;

import io.fabric8.kubernetes.api.model.Pod;
import io.javaoperatorsdk.operator.api.config.informer.Informer;
import io.javaoperatorsdk.operator.api.reconciler.Context;
import io.javaoperatorsdk.operator.api.reconciler.ControllerConfiguration;
import io.javaoperatorsdk.operator.api.reconciler.Reconciler;
import io.javaoperatorsdk.operator.api.reconciler.UpdateControl;
import io.javaoperatorsdk.operator.processing.event.source.filter.GenericFilter;

/** Caches every Pod. A cache needs a controller here, so this one filters out all events. */
@ControllerConfiguration(informer = @Informer(genericFilter = PodCache.Nothing.class))
public final class PodCache implements Reconciler<Pod> {
  /** Lets no event through. */
  public static final class Nothing implements GenericFilter<Pod> {
    @Override
    public boolean accept(Pod pod) {
      return false;
    }
  }

  @Override
  public UpdateControl<Pod> reconcile(Pod pod, Context<Pod> context) {
    return UpdateControl.noUpdate();
  }
}
