import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.stream.Collectors;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.metadata.placement.UsableBroker;
import org.apache.kafka.tools.reassign.ReassignPartitionsCommand;

/**
 * Runs the assignment code of `kafka-reassign-partitions --generate` without a cluster.
 *
 * <p>Reads lines `broker ID [RACK]` and `partition TOPIC INDEX ID...`. Prints the seconds that Kafka
 * took, then each partition's new replicas in the order read.
 */
public class Generate {
    public static void main(String[] args) throws Exception {
        var brokers = new ArrayList<UsableBroker>();
        var order = new ArrayList<TopicPartition>();
        var current = new HashMap<TopicPartition, List<Integer>>();
        for (var line : new BufferedReader(new InputStreamReader(System.in)).lines().toList()) {
            var words = line.split(" ");
            if (words[0].equals("broker")) {
                var rack = Optional.ofNullable(words.length > 2 ? words[2] : null);
                brokers.add(new UsableBroker(Integer.parseInt(words[1]), rack, false));
            } else {
                var partition = new TopicPartition(words[1], Integer.parseInt(words[2]));
                order.add(partition);
                current.put(partition, Arrays.stream(words).skip(3).map(Integer::valueOf).toList());
            }
        }

        var calculate = ReassignPartitionsCommand.class.getDeclaredMethod(
            "calculateAssignment", Map.class, List.class);
        calculate.setAccessible(true);
        long start = System.nanoTime();
        var proposed = (Map<?, ?>) calculate.invoke(null, current, brokers);

        var output = new StringBuilder().append((System.nanoTime() - start) / 1e9).append('\n');
        for (var partition : order) {
            var replicas = ((List<?>) proposed.get(partition)).stream().map(Object::toString);
            output.append(replicas.collect(Collectors.joining(" "))).append('\n');
        }
        System.out.print(output);
    }
}
